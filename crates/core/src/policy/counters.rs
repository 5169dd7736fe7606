//! The event counters of a rule.

use std::cell::Cell;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counter {
    /// Commands that omitted, dropped or exceeded a TTL, whatever their outcome.
    Flagged,
    Refused,
    Repaired,
    Swept,
    /// Keys that an `audit` rule found without a TTL after grace.
    Leaked,
    /// TTL extensions by `renew`.
    Renewed,
}

#[derive(Debug, Default)]
pub struct Counters([Cell<u64>; Counter::ALL.len()]);

impl Counter {
    pub const ALL: [Self; 6] =
        [Self::Flagged, Self::Refused, Self::Repaired, Self::Swept, Self::Leaked, Self::Renewed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Flagged => "flagged",
            Self::Refused => "refused",
            Self::Repaired => "repaired",
            Self::Swept => "swept",
            Self::Leaked => "leaked",
            Self::Renewed => "renewed",
        }
    }
}

impl Counters {
    pub fn increment(&self, counter: Counter) {
        self.0[counter as usize].update(|count| count + 1);
    }

    pub fn iter_named_counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        Counter::ALL.into_iter().map(|counter| (counter.name(), self.0[counter as usize].get()))
    }
}
