//! Key statistics by shape, and within a shape by the rule that decides the keys.

use std::rc::Rc;

use hashbrown::HashMap;

use super::persistent_sample::PersistentSample;
use super::probe::{KeyMetadata, SamplingMode};
use super::timestamp::find_window_position;
use crate::audit::cluster::{ShapeId, TtlCounts};
use crate::audit::{bottom_k::BottomK, thresholds::*};
use crate::policy::rule::{Rule, RuleId, Verdict};
use crate::types::{KeyState, Millis};

#[derive(Default)]
pub struct StatsByShape {
    shapes: HashMap<ShapeId, ShapeStats>,
    /// The number of (shape, rule) pairs.
    pair_count: usize,
    /// The time of the audit.
    time: Millis,
}

#[derive(Default)]
pub struct ShapeStats {
    pub stats_by_rule: HashMap<Option<RuleId>, ShapeRuleStats>,
    /// Estimated and measured bytes.
    pub(super) size_sample: BottomK<u64, (u64, u64), SIZE_SAMPLE_COUNT>,
    pub persistent_sample: PersistentSample,
    pub has_unread_field_ttls: bool,
    pub min_ttl: Option<Millis>,
}

#[derive(Default)]
pub struct ShapeRuleStats {
    pub rule: Option<Rc<Rule>>,
    pub key_count: u64,
    pub persistent_count: u64,
    pub ttl_count: u64,
    pub over_max_count: u64,
    pub max_ttl: Option<Millis>,
    pub persistent_bytes: UnscaledBytes,
    pub expiring_bytes: UnscaledBytes,
    sample: Option<(SampleRank, Box<[u8]>)>,
}

/// Sums of sizes, indexed by `SamplingMode`.
type UnscaledBytes = [u64; 2];
/// Sorts persistent keys first, then keys over `max`, then by hash.
type SampleRank = (bool, bool, u64);

pub fn truncate_retained_name(name: &[u8]) -> &[u8] {
    &name[..name.len().min(MAX_RETAINED_NAME_LEN)]
}

impl StatsByShape {
    pub fn new(time: Millis) -> Self {
        Self { time, ..Self::default() }
    }

    pub fn shapes(&self) -> &HashMap<ShapeId, ShapeStats> {
        &self.shapes
    }

    pub fn is_full(&self) -> bool {
        self.pair_count >= MAX_SHAPE_RULE_PAIRS
    }

    pub fn add_key(&mut self, name: &[u8], key: &KeyMetadata, rule: Option<&Rc<Rule>>) {
        let (mut shape_id, rule_id) = (key.shape_id, rule.map(|rule| rule.id()));
        let has_rule = |stats: &ShapeStats| stats.stats_by_rule.contains_key(&rule_id);
        if self.is_full() && !self.shapes.get(&shape_id).is_some_and(has_rule) {
            shape_id.index = None;
        }
        let stats = self.shapes.entry(shape_id).or_default();
        if let (SamplingMode::Sampled, Some(bytes)) = (key.sampling_mode, key.probe_result.bytes) {
            stats.size_sample.insert_item(key.hash, || (key.estimated_bytes, bytes));
        }
        stats.min_ttl = stats.min_ttl.into_iter().chain(key.ttl).min();
        if key.is_persistent() {
            let find_window = || find_window_position(name, self.time);
            stats.persistent_sample.add_key(key.hash, key.probe_result.idle_seconds, find_window);
            stats.has_unread_field_ttls |= key.probe_result.has_unread_field_ttls;
        }
        let rule_stats = stats.stats_by_rule.entry(rule_id).or_insert_with(|| {
            self.pair_count += 1;
            ShapeRuleStats { rule: rule.cloned(), ..ShapeRuleStats::default() }
        });
        rule_stats.add_key(name, key);
    }

    /// Removes the unclassified keys, so that they can be recounted under new shapes.
    pub fn remove_unclassified_keys(&mut self) {
        self.shapes.retain(|shape_id, _| shape_id.index.is_some());
        self.pair_count = self.shapes.values().map(|stats| stats.stats_by_rule.len()).sum();
    }

    pub fn find_max_idle_seconds(&self) -> u64 {
        let samples = self.shapes.values().map(|stats| &stats.persistent_sample);
        samples.flat_map(PersistentSample::iter_idle_seconds).max().unwrap_or(0)
    }

    pub fn get_ttl_counts(&self, shape_id: ShapeId) -> Option<TtlCounts> {
        let totals = self.shapes.get(&shape_id)?.compute_totals();
        Some(TtlCounts { total: totals.key_count as usize, with_ttl: totals.ttl_count as usize })
    }
}

impl ShapeStats {
    pub fn compute_totals(&self) -> ShapeRuleStats {
        self.stats_by_rule.values().fold(ShapeRuleStats::default(), ShapeRuleStats::merge_stats)
    }

    /// Returns the measured bytes plus the estimated bytes, corrected by the sample's error.
    pub fn scale_bytes(&self, [estimated_bytes, measured_bytes]: UnscaledBytes) -> u64 {
        let estimated_sum: u64 = self.size_sample.values().map(|sizes| sizes.0).sum();
        let measured_sum: u64 = self.size_sample.values().map(|sizes| sizes.1).sum();
        let scale =
            if estimated_sum == 0 { 1.0 } else { measured_sum as f64 / estimated_sum as f64 };
        measured_bytes + (estimated_bytes as f64 * scale).round() as u64
    }
}

impl ShapeRuleStats {
    fn add_key(&mut self, name: &[u8], key: &KeyMetadata) {
        let (kind, has_field_ttl) =
            (key.shape_id.partition.key_type, key.probe_result.has_field_ttl);
        let state = Some(KeyState { key_type: kind, ttl: key.ttl, has_field_ttl });
        let verdict = self.rule.as_ref().map(|rule| rule.settings.evaluate_key(state));
        let (is_persistent, is_over_max) = (key.is_persistent(), verdict == Some(Verdict::OverMax));
        self.key_count += 1;
        self.persistent_count += u64::from(is_persistent);
        self.ttl_count += u64::from(key.ttl.is_some());
        self.over_max_count += u64::from(is_over_max);
        self.max_ttl = self.max_ttl.max(key.ttl);
        let bytes =
            if is_persistent { &mut self.persistent_bytes } else { &mut self.expiring_bytes };
        bytes[key.sampling_mode as usize] += key.get_unscaled_bytes();
        let rank = (!is_persistent, !is_over_max, key.hash);
        if self.sample.as_ref().is_none_or(|(best_rank, _)| rank < *best_rank) {
            self.sample = Some((rank, truncate_retained_name(name).into()));
        }
    }

    /// The result has no `rule`.
    pub fn merge_stats(self, other: &Self) -> Self {
        let add_bytes = |left_bytes: UnscaledBytes, right_bytes: UnscaledBytes| {
            [left_bytes[0] + right_bytes[0], left_bytes[1] + right_bytes[1]]
        };
        Self {
            rule: None,
            key_count: self.key_count + other.key_count,
            persistent_count: self.persistent_count + other.persistent_count,
            ttl_count: self.ttl_count + other.ttl_count,
            over_max_count: self.over_max_count + other.over_max_count,
            max_ttl: self.max_ttl.max(other.max_ttl),
            persistent_bytes: add_bytes(self.persistent_bytes, other.persistent_bytes),
            expiring_bytes: add_bytes(self.expiring_bytes, other.expiring_bytes),
            sample: self.sample.into_iter().chain(other.sample.clone()).min(),
        }
    }

    pub fn get_sample_name(&self) -> &[u8] {
        self.sample.as_ref().map_or(&[], |(_, name)| name)
    }
}
