//! A uniform sample of a shape's persistent keys: their idle times and the dates in their names.

use std::collections::BinaryHeap;

use super::timestamp::WindowPosition;
use crate::audit::thresholds::PERSISTENT_SAMPLE_COUNT;

/// Retains the keys of lowest rank, in a third of the memory of a `BottomK`.
#[derive(Default)]
pub struct PersistentSample(BinaryHeap<SampledKey>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SampledKey {
    /// The low bits of the key's hash, since the high bits select the other samples.
    rank: u32,
    has_idle_time: bool,
    idle_seconds: u32,
    window: Option<WindowPosition>,
}

impl PersistentSample {
    pub fn accepts_hash(&self, hash: u64) -> bool {
        self.0.len() < PERSISTENT_SAMPLE_COUNT
            || self.0.peek().is_some_and(|highest_entry| (hash as u32) < highest_entry.rank)
    }

    pub fn add_key(
        &mut self,
        hash: u64,
        idle_seconds: Option<u64>,
        find_window: impl FnOnce() -> Option<WindowPosition>,
    ) {
        if !self.accepts_hash(hash) {
            return;
        }
        if self.0.len() == PERSISTENT_SAMPLE_COUNT {
            self.0.pop();
        }
        self.0.push(SampledKey {
            rank: hash as u32,
            has_idle_time: idle_seconds.is_some(),
            idle_seconds: idle_seconds.unwrap_or(0).try_into().unwrap_or(u32::MAX),
            window: find_window(),
        });
    }

    /// Yields the idle time of each key that has one.
    pub fn iter_idle_seconds(&self) -> impl Iterator<Item = u64> + Clone {
        self.0.iter().filter(|key| key.has_idle_time).map(|key| key.idle_seconds.into())
    }

    pub fn iter_windows(&self) -> impl Iterator<Item = Option<WindowPosition>> + Clone {
        self.0.iter().map(|key| key.window)
    }

    pub fn compute_median_idle_seconds(&self) -> Option<u64> {
        let mut idle_times: Vec<u64> = self.iter_idle_seconds().collect();
        let middle_index = idle_times.len() / 2;
        (!idle_times.is_empty()).then(|| *idle_times.select_nth_unstable(middle_index).1)
    }
}
