//! Spreads the deadlines of a sweep, so that its keys do not all expire together.
//!
//! A key's deadline is a function of its name. So when a client sets a deadline, the one that a sweep
//! may have given the key can be computed without any state for that key.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use crate::types::Millis;

/// The deadlines that a sweep chooses from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JitterWindow(pub Range<Millis>);

impl JitterWindow {
    pub fn get_width(&self) -> Millis {
        self.0.end - self.0.start
    }

    /// The one deadline in the window that is congruent to the hash of `name`, modulo the width.
    pub fn choose_deadline(&self, name: &[u8]) -> Millis {
        let (start, width) = (self.0.start, self.get_width());
        start + ((xxh3_64(name) % width as u64) as Millis - start).rem_euclid(width)
    }
}
