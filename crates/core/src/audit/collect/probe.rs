//! The metadata of one key, and requests for the parts of it that are expensive to read.

use crate::audit::input::{Options, ProbeResult, ScannedKey};
use crate::audit::{cluster::ShapeId, thresholds::*};
use crate::types::{Db, KeyType, Millis};

/// A request for fields of a `ProbeResult`. Pass it to `Audit::complete_probe` before the pass
/// ends, even without a result. Other keys may be visited in the meantime.
#[derive(Debug)]
#[must_use]
pub struct Probe {
    pub name: Box<[u8]>,
    pub db: Db,
    pub needs_bytes: bool,
    pub needs_idle_time: bool,
    pub needs_field_ttl: bool,
    pub(crate) metadata: KeyMetadata,
}

#[derive(Clone, Copy, Debug)]
pub struct KeyMetadata {
    pub shape_id: ShapeId,
    pub hash: u64,
    pub ttl: Option<Millis>,
    pub length: Option<u64>,
    pub sampling_mode: SamplingMode,
    pub estimated_bytes: u64,
    pub probe_result: ProbeResult,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SamplingMode {
    /// A key's size is an estimate, scaled by the error of the shape's measured sample.
    #[default]
    Sampled,
    /// Every key is measured.
    Full,
}

impl Probe {
    /// Whether the value may be an integer that the server shares among keys, which is below 10,000.
    pub fn may_share_object(&self) -> bool {
        self.metadata.shape_id.partition.key_type == KeyType::String
            && self.metadata.length.is_none_or(|length| length <= "9999".len() as u64)
    }
}

impl KeyMetadata {
    /// Keeps a previously measured size if `result` has none.
    pub fn set_probe_result(&mut self, name: &[u8], result: ProbeResult, options: &Options) {
        let (key_type, db) = (self.shape_id.partition.key_type, self.shape_id.partition.db);
        let (ttl, length, bytes) = (self.ttl, self.length, result.bytes);
        let key = ScannedKey { name, db, key_type, ttl, length, bytes };
        let bytes = if options.usage_omits_names { add_name_to_usage(&key) } else { bytes };
        self.probe_result = ProbeResult { bytes: bytes.or(self.probe_result.bytes), ..result };
    }

    pub fn is_persistent(&self) -> bool {
        self.ttl.is_none() && !self.probe_result.has_field_ttl
    }

    /// Returns the size to sum and rank by, which does not depend on which keys were sampled.
    pub fn get_unscaled_bytes(&self) -> u64 {
        let is_measured = self.sampling_mode == SamplingMode::Full;
        self.probe_result.bytes.filter(|_| is_measured).unwrap_or(self.estimated_bytes)
    }
}

pub fn estimate_key_bytes(key: &ScannedKey) -> u64 {
    let element_bytes = if key.key_type == KeyType::String { 1 } else { ELEMENT_BYTES };
    let value_bytes = round_to_size_class(key.length.unwrap_or(0) * element_bytes + 4);
    KEY_OVERHEAD_BYTES + estimate_name_bytes(key.name) + value_bytes
}

/// The largest allocation that holds both a string and its name.
pub const MAX_EMBEDDED_USAGE: u64 = 80;

/// Completes `key.bytes`, from a server whose `MEMORY USAGE` excludes the name. That server embeds a
/// short string in one allocation with its name, and then does include it.
pub fn add_name_to_usage(key: &ScannedKey) -> Option<u64> {
    let usage = key.bytes?;
    // The object's header, the headers of the two strings, and any deadline.
    let min_len = 20 + key.name.len() as u64;
    let embedded_len = min_len + 3 + if key.ttl.is_some() { 8 } else { 0 };
    let is_embedded = key.key_type == KeyType::String
        && (min_len..=MAX_EMBEDDED_USAGE).contains(&usage)
        && key.length.map_or(usage <= 64, |length| embedded_len + length <= 64);
    Some(usage + if is_embedded { 0 } else { estimate_name_bytes(key.name) })
}

fn estimate_name_bytes(name: &[u8]) -> u64 {
    round_to_size_class(name.len() as u64 + 2)
}

/// jemalloc rounds up to a quarter of the next lower power of two, and to at least 8 bytes.
fn round_to_size_class(len: u64) -> u64 {
    len.next_multiple_of(((1 << len.ilog2()) / 4).max(8))
}
