//! A radix trie. It finds the values under each prefix of a key, in time independent of its size.

#[derive(Clone)]
pub struct Trie<T> {
    /// The path to this node, after the byte of the parent's edge.
    label: Vec<u8>,
    values: Vec<T>,
    edges: Edges,
    children: Vec<Trie<T>>,
}

/// Maps a byte to a child. It is a table, because a search would mispredict a branch at each node.
#[derive(Clone, Default)]
struct Edges {
    /// Each child's byte.
    bytes: Vec<u8>,
    min_byte: u8,
    /// For each byte from `min_byte` to the highest, the index of its child or `u16::MAX`.
    table: Box<[u16]>,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        let edges = Edges::default();
        Self { label: Vec::new(), values: Vec::new(), edges, children: Vec::new() }
    }
}

impl<T> Trie<T> {
    /// Visits the values under every prefix of `key`, shortest first, each with the rest of `key`.
    #[inline(always)]
    pub fn visit_prefixes<'a, 'k>(
        &'a self,
        mut key: &'k [u8],
        mut visitor: impl FnMut(&'a T, &'k [u8]),
    ) {
        let mut node = self;
        // Labels are short, so this is faster than a call of `memcmp`.
        while let Some((head, suffix)) = key.split_at_checked(node.label.len())
            && std::iter::zip(head, &node.label)
                .all(|(left_byte, right_byte)| left_byte == right_byte)
        {
            node.values.iter().for_each(|value| visitor(value, suffix));
            let Some((&byte, suffix)) = suffix.split_first() else { return };
            let Some(child_index) = node.edges.find_child(byte) else { return };
            (node, key) = (&node.children[child_index], suffix);
        }
    }

    /// False if no path is a prefix of a key that starts with `byte`.
    #[inline(always)]
    pub fn may_start_with(&self, byte: u8) -> bool {
        match self.label.first() {
            Some(&first_byte) => first_byte == byte,
            None => !self.values.is_empty() || self.edges.find_child(byte).is_some(),
        }
    }

    /// Visits each offset in `text` at which a path may start, in ascending order.
    #[inline(always)]
    pub fn visit_start_offsets(&self, text: &[u8], visitor: impl FnMut(usize)) {
        match self.label.first() {
            Some(&first_byte) => memchr::memchr_iter(first_byte, text).for_each(visitor),
            None => {
                (0..text.len()).filter(|&index| self.may_start_with(text[index])).for_each(visitor)
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.children.is_empty()
    }

    pub fn insert(&mut self, path: &[u8], value: T) {
        self.update_values(path, |values| values.push(value));
    }

    /// Passes the values at `path` to `apply_update`, and removes the nodes that are empty
    /// afterwards.
    pub fn update_values(&mut self, path: &[u8], apply_update: impl FnOnce(&mut Vec<T>)) {
        if self.is_empty() {
            self.label = path.into();
        }
        let common_len = self
            .label
            .iter()
            .zip(path)
            .take_while(|(left_byte, right_byte)| left_byte == right_byte)
            .count();
        if common_len < self.label.len() {
            let mut tail = std::mem::take(self);
            self.label = tail.label.drain(..common_len).collect();
            self.edges.update_bytes(|bytes| bytes.push(tail.label.remove(0)));
            self.children.push(tail);
        }
        let Some((&byte, suffix)) = path[common_len..].split_first() else {
            return apply_update(&mut self.values);
        };
        let child_index = self.edges.find_child(byte).unwrap_or_else(|| {
            self.edges.update_bytes(|bytes| bytes.push(byte));
            self.children.push(Self::default());
            self.children.len() - 1
        });
        self.children[child_index].update_values(suffix, apply_update);
        if self.children[child_index].is_empty() {
            self.edges.update_bytes(|bytes| _ = bytes.swap_remove(child_index));
            self.children.swap_remove(child_index);
        }
    }
}

impl Edges {
    #[inline]
    fn find_child(&self, byte: u8) -> Option<usize> {
        let child = *self.table.get(usize::from(byte.wrapping_sub(self.min_byte)))?;
        Some(usize::from(child)).filter(|&child| child < self.bytes.len())
    }

    fn update_bytes(&mut self, apply_update: impl FnOnce(&mut Vec<u8>)) {
        apply_update(&mut self.bytes);
        self.min_byte = self.bytes.iter().copied().min().unwrap_or(0);
        let table_len =
            self.bytes.iter().max().map_or(0, |&byte| usize::from(byte - self.min_byte) + 1);
        self.table = vec![u16::MAX; table_len].into();
        for (child, &byte) in (0..).zip(&self.bytes) {
            self.table[usize::from(byte - self.min_byte)] = child;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn trie_matches_a_linear_search() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut generate_path = || (0..rng.usize(..6)).map(|_| rng.u8(..3)).collect::<Vec<u8>>();
        let (mut trie, mut paths) = (Trie::default(), Vec::new());
        for _ in 0..3_000 {
            let (path, key) = (generate_path(), generate_path());
            if paths.contains(&path) {
                paths.retain(|other_path| *other_path != path);
                trie.update_values(&path, Vec::clear);
            } else {
                paths.push(path.clone());
                trie.insert(&path, path.clone());
            }
            let mut actual = Vec::new();
            trie.visit_prefixes(&key, |path, suffix| {
                assert_eq!([path, suffix].concat(), key);
                actual.push(path)
            });
            let mut expected: Vec<_> = paths.iter().filter(|path| key.starts_with(path)).collect();
            expected.sort();
            assert_eq!(actual, expected);
        }
    }
}
