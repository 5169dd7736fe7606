//! Retains the `K` items of lowest rank, in any insertion order. Ranked by a hash, they are a
//! uniform sample.

use std::collections::BTreeMap;

pub struct BottomK<R, T, const K: usize> {
    items: BTreeMap<R, T>,
    /// The highest rank in `items`, once it has `K` entries.
    max_rank: Option<R>,
    has_overflowed: bool,
}

impl<R, T, const K: usize> Default for BottomK<R, T, K> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), max_rank: None, has_overflowed: false }
    }
}

impl<R: Ord + Copy, T, const K: usize> BottomK<R, T, K> {
    pub fn accepts_rank(&self, rank: R) -> bool {
        self.max_rank.is_none_or(|max_rank| rank < max_rank)
    }

    pub fn insert_item(&mut self, rank: R, create_item: impl FnOnce() -> T) {
        self.has_overflowed |= self.max_rank.is_some();
        if self.accepts_rank(rank) {
            self.items.insert(rank, create_item());
            if self.items.len() > K {
                self.items.pop_last();
            }
            self.max_rank = self.items.keys().last().copied().filter(|_| self.items.len() == K);
        }
    }

    /// Whether any item was discarded.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.items.values()
    }

    pub fn into_values(self) -> impl Iterator<Item = T> {
        self.items.into_values()
    }
}
