//! The statistics of one count pass. It measures few keys, since `MEMORY USAGE` on every key would
//! double the time of an audit.

use std::cmp::Reverse;
use std::rc::Rc;

use super::probe::{KeyMetadata, Probe, SamplingMode, estimate_key_bytes};
use super::shape_stats::{StatsByShape, truncate_retained_name};
use crate::audit::input::{Options, ProbeResult, ScannedKey};
use crate::audit::{bottom_k::BottomK, cluster::ShapeId, histogram::Histogram, thresholds::*};
use crate::policy::rule::Rule;
use crate::types::{KeyType, Millis, hash_key};

/// Ranked by unscaled size, then by hash.
type LargestKeys = BottomK<(Reverse<u64>, u64), (Box<[u8]>, KeyMetadata), MAX_LARGEST_KEYS>;

#[derive(Default)]
pub struct KeyspaceStats {
    pub stats_by_shape: StatsByShape,
    pub ttl_histogram: Histogram,
    /// False if the server denies `MEMORY USAGE`, so that all sizes are estimates.
    pub has_measured_sizes: bool,
    /// Indexed by `SamplingMode`, since estimates and measurements are not comparable.
    largest_keys: [LargestKeys; 2],
}

impl KeyspaceStats {
    pub fn new(time: Millis) -> Self {
        Self { stats_by_shape: StatsByShape::new(time), ..Self::default() }
    }

    /// Decides what to measure. The probe's `name` is left empty, as most keys need no probe.
    pub fn create_probe(
        &self,
        key: &ScannedKey,
        shape_id: ShapeId,
        mode: SamplingMode,
        options: &Options,
    ) -> Probe {
        let &ScannedKey { name, db, key_type, ttl, length, bytes } = key;
        let (hash, estimated_bytes) = (hash_key(db, name), estimate_key_bytes(key));
        let max_len = if key_type == KeyType::String {
            MAX_ESTIMATED_STRING_LEN
        } else {
            MAX_ESTIMATED_COLLECTION_LEN
        };
        let is_estimated = bytes.is_none() && length.is_some_and(|length| length <= max_len);
        let sampling_mode = if is_estimated { mode } else { SamplingMode::Full };
        let probe_result = ProbeResult::default();
        let mut metadata = KeyMetadata {
            shape_id,
            hash,
            ttl,
            length,
            sampling_mode,
            estimated_bytes,
            probe_result,
        };
        metadata.set_probe_result(name, ProbeResult { bytes, ..probe_result }, options);

        let stats = self.stats_by_shape.shapes().get(&shape_id);
        let needs_bytes = bytes.is_none()
            && (sampling_mode == SamplingMode::Full
                || stats.is_none_or(|stats| stats.size_sample.accepts_rank(hash))
                || self.largest_keys[sampling_mode as usize]
                    .accepts_rank((Reverse(estimated_bytes), hash)));
        // An unclassified key may be recounted, and then be in the sample of its new shape.
        let needs_idle_time = ttl.is_none()
            && (stats.is_none_or(|stats| stats.persistent_sample.accepts_hash(hash))
                || mode == SamplingMode::Full && shape_id.index.is_none());
        let needs_field_ttl =
            options.may_have_field_ttls && key_type == KeyType::Hash && ttl.is_none();
        Probe { name: Box::default(), db, needs_bytes, needs_idle_time, needs_field_ttl, metadata }
    }

    pub fn add_key(&mut self, name: &[u8], key: &KeyMetadata, rule: Option<&Rc<Rule>>) {
        self.stats_by_shape.add_key(name, key, rule);
        self.has_measured_sizes |= key.probe_result.bytes.is_some();
        if let Some(ttl) = key.ttl {
            self.ttl_histogram.add_duration(ttl);
        }
        let rank = (Reverse(key.get_unscaled_bytes()), key.hash);
        let create_entry = || (truncate_retained_name(name).into(), *key);
        self.largest_keys[key.sampling_mode as usize].insert_item(rank, create_entry);
    }

    /// Returns the name, metadata and size of the largest keys, by descending size.
    pub fn get_largest_keys(&self) -> Vec<(&[u8], &KeyMetadata, u64)> {
        let mut keys: Vec<_> = (self.largest_keys.iter().flat_map(BottomK::values))
            .map(|(name, key)| {
                (&**name, key, key.probe_result.bytes.unwrap_or(key.estimated_bytes))
            })
            .collect();
        keys.sort_by_key(|&(_, key, bytes)| (Reverse(bytes), key.hash));
        keys.truncate(MAX_LARGEST_KEYS);
        keys
    }
}
