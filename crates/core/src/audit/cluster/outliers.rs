//! Finds subshapes that were too rare for the sample, and whose names match another shape: a few
//! `page:/about_views` among a million `page:/about`.

use std::collections::BTreeMap;

use super::affixes::AffixStats;
use super::catalog::{Catalog, ShapeEntry, ShapeId};
use super::counts::TtlCounts;
use super::lexer::IdFormat;
use super::template::OutlierId;
use crate::audit::thresholds::MAX_OUTLIER_AFFIX_COUNT;

/// By shape index, part index, id format and separator. Each entry has its own capacity, so that
/// unrelated keys cannot displace a subshape.
#[derive(Default)]
pub struct AffixOutliers(BTreeMap<(usize, usize, IdFormat, u8), AffixStats>);

impl AffixOutliers {
    pub fn add_outlier(&mut self, shape_index: usize, outlier: OutlierId, has_ttl: bool) {
        let OutlierId { part_index, format, separator, id } = outlier;
        let stats = self.0.entry((shape_index, part_index, format, separator)).or_default();
        if stats.count_affixes() <= MAX_OUTLIER_AFFIX_COUNT {
            stats.add_id(format, id, has_ttl);
        }
    }

    /// Returns each subshape with the index of its parent shape.
    pub fn find_subshapes(
        &self,
        catalog: &Catalog,
        get_ttl_counts: impl Fn(ShapeId) -> Option<TtlCounts>,
    ) -> Vec<(usize, ShapeEntry)> {
        let mut subshapes = Vec::new();
        for (&(index, part_index, format, _), stats) in &self.0 {
            let parent = &catalog.shapes()[index];
            if let Some(counts) =
                get_ttl_counts(ShapeId { partition: parent.partition, index: Some(index) })
                && stats.count_affixes() <= MAX_OUTLIER_AFFIX_COUNT
            {
                for affix in stats.find_subshape_affixes(format, counts) {
                    let template = parent.template.with_affix(part_index, affix);
                    subshapes.push((index, ShapeEntry { template, ..*parent }));
                }
            }
        }
        subshapes
    }
}
