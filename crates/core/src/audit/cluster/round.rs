//! One clustering round: mines new shapes from a sample of the unclassified keys.

use std::collections::BTreeMap;

use super::catalog::{KeyPartition, ShapeEntry};
use super::miner::{MinedTemplate, SampleKey, TemplateMiner};
use crate::audit::{bottom_k::BottomK, thresholds::*};

/// Ranked by key hash.
pub type UnclassifiedSample = BottomK<u64, (KeyPartition, SampleKey), MAX_ROUND_SAMPLE_COUNT>;

pub struct ClusteringRound {
    round_number: usize,
    miners: Vec<(KeyPartition, TemplateMiner)>,
    templates: Vec<(KeyPartition, MinedTemplate)>,
    /// The sample contains every unclassified key.
    pub is_exhaustive: bool,
    pub key_count: usize,
    /// The sample keys that have a shape now.
    pub classified_count: usize,
}

impl ClusteringRound {
    pub fn new(round_number: usize, sample: UnclassifiedSample, is_full_scan: bool) -> Self {
        let is_exhaustive = is_full_scan && !sample.has_overflowed();
        let mut keys_by_partition: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (partition, key) in sample.into_values() {
            keys_by_partition.entry(partition).or_default().push(key);
        }
        let key_count = keys_by_partition.values().map(Vec::len).sum();
        let groups = keys_by_partition.into_iter();
        let miners =
            groups.map(|(partition, keys)| (partition, TemplateMiner::new(keys))).collect();
        Self {
            round_number,
            miners,
            templates: vec![],
            is_exhaustive,
            key_count,
            classified_count: 0,
        }
    }

    pub fn is_done(&self) -> bool {
        self.miners.is_empty() && self.templates.is_empty()
    }

    /// Advances a miner, or passes one shape to `add_shape`, which returns whether it had capacity.
    pub fn run_step(&mut self, add_shape: impl FnOnce(ShapeEntry) -> bool) {
        if let Some((partition, miner)) = self.miners.last_mut() {
            let Some(mut templates) = miner.run_step() else { return };
            templates
                .retain(|mined_template| self.is_exhaustive || mined_template.is_representative());
            self.templates
                .extend(templates.into_iter().map(|mined_template| (*partition, mined_template)));
            self.miners.pop();
            if self.miners.is_empty() {
                // Library shapes and common shapes are popped first, in case the catalog fills up.
                self.templates.sort_by_key(|(partition, mined_template)| {
                    (partition.library.is_some(), mined_template.counts.total)
                });
            }
        } else if let Some((partition, MinedTemplate { template, counts })) = self.templates.pop()
            && add_shape(ShapeEntry { partition, template, round_number: self.round_number })
        {
            self.classified_count += counts.total;
        }
    }
}
