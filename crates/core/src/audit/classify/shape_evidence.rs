//! The input of the classifier.

use crate::audit::cluster::{Catalog, ShapeId, Template};
use crate::audit::collect::{ObservedCounts, RelatedKeyStats, ShapeRuleStats, ShapeStats};
use crate::audit::input::Options;

/// The results of the earlier stages for one shape.
pub struct ShapeEvidence<'a> {
    pub shape_id: ShapeId,
    pub stats: &'a ShapeStats,
    pub totals: ShapeRuleStats,
    pub catalog: &'a Catalog,
    pub related_keys: &'a RelatedKeyStats,
    pub observed_counts: ObservedCounts,
    /// The longest idle time of any sampled key, of any shape.
    pub max_idle_seconds: u64,
    pub options: &'a Options,
}

impl ShapeEvidence<'_> {
    /// `None` for the keys that match no shape.
    pub fn get_template(&self) -> Option<&Template> {
        self.catalog.get_template(self.shape_id)
    }
}
