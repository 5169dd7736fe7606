//! Assigns the observations of `audit` rules to shapes.

use hashbrown::HashMap;

use crate::audit::cluster::{Catalog, KeyPartition, ShapeId};
use crate::policy::observation::{Behavior, Observation};

#[derive(Clone, Copy, Default)]
pub struct ObservedCounts {
    pub persisted_count: u64,
    pub recreated_count: u64,
}

/// An observed key need not exist any more: its name, type and database determine its shape.
pub fn count_observations(
    observations: &[Observation],
    catalog: &Catalog,
) -> HashMap<ShapeId, ObservedCounts> {
    let mut counts_by_shape: HashMap<_, ObservedCounts> = HashMap::new();
    for Observation { behavior, db, key_type, key, count } in observations {
        let partition = KeyPartition::from_key(key, *db, *key_type);
        if let Some(index) = catalog.find_shape(key, partition) {
            let counts =
                counts_by_shape.entry(ShapeId { partition, index: Some(index) }).or_default();
            let total = match behavior {
                Behavior::Persisted => &mut counts.persisted_count,
                Behavior::Recreated => &mut counts.recreated_count,
            };
            *total = total.saturating_add(*count);
        }
    }
    counts_by_shape
}
