//! Frequency counts.

use std::hash::Hash;

use hashbrown::{HashMap, HashSet};

#[derive(Clone, Copy, Default)]
pub struct TtlCounts {
    pub total: usize,
    pub with_ttl: usize,
}

impl TtlCounts {
    pub fn add_key(&mut self, has_ttl: bool) {
        self.total += 1;
        self.with_ttl += usize::from(has_ttl);
    }
}

pub fn count_occurrences<T: Eq + Hash>(items: impl Iterator<Item = T>) -> HashMap<T, usize> {
    let mut counts = HashMap::new();
    items.for_each(|item| *counts.entry(item).or_default() += 1);
    counts
}

pub fn collect_distinct_items<T: Eq + Hash>(items: impl Iterator<Item = T>) -> HashSet<T> {
    items.collect()
}

pub fn collect_frequent_items<T: Eq + Hash>(
    items: impl Iterator<Item = T>,
    min_count: usize,
) -> HashSet<T> {
    let counts = count_occurrences(items).into_iter();
    counts.filter_map(|(item, count)| (count >= min_count).then_some(item)).collect()
}
