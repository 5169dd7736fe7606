//! A trie of glob patterns. Patterns share the work for the literals and wildcards that they have in
//! common, so the time of a lookup depends on the key and not on the number of patterns.

use std::cell::Cell;

use super::glob::{Atom, ByteClass, Glob};
use super::trie::Trie;

/// A path ends after this many wildcards, which limits the memory of a pattern.
const MAX_PATH_STEPS: usize = 16;
/// A path ends this many atoms after a star, because they may be compared at each offset of a key.
const MAX_UNANCHORED_ATOMS: usize = 64;

type Entry<T> = (T, PathEnding);

#[derive(Clone)]
pub struct GlobTrie<T> {
    root: Trie<Node<T>>,
    lookup_count: Cell<u64>,
}

/// The patterns that share a path, up to the end of a run of literal bytes.
#[derive(Clone)]
struct Node<T> {
    /// The values whose paths end here.
    values: Vec<Entry<T>>,
    children: Vec<(Wildcard, Trie<Node<T>>)>,
    /// The number of the last lookup that reached this node.
    last_lookup: Cell<u64>,
}

#[derive(Clone, PartialEq)]
enum Wildcard {
    Star,
    /// A `?` or a class, and the number of its repetitions.
    Run(ByteClass, usize),
}

/// What a pattern requires of a key after the end of its path.
#[derive(Clone, Copy, PartialEq)]
enum PathEnding {
    EndOfKey,
    Star,
    /// The path is only a part of the pattern.
    Truncated,
}

/// A pattern as its steps, each a run of literals and a wildcard, and then its last literals.
struct Path {
    steps: Vec<(Vec<u8>, Wildcard)>,
    literals: Vec<u8>,
    ending: PathEnding,
}

impl<T> Default for GlobTrie<T> {
    fn default() -> Self {
        Self { root: Trie::default(), lookup_count: Cell::new(0) }
    }
}

impl<T> GlobTrie<T> {
    /// A test of the first byte, which avoids a lookup for most unrelated keys.
    #[inline]
    pub fn may_match(&self, key: &[u8]) -> bool {
        key.first().is_none_or(|&byte| self.root.may_start_with(byte))
    }

    /// Visits each value whose pattern, which `get_glob` returns, matches `key`.
    #[inline]
    pub fn visit_matches<'a>(
        &'a self,
        key: &[u8],
        get_glob: impl Fn(&T) -> &Glob,
        mut visitor: impl FnMut(&'a T),
    ) {
        self.lookup_count.update(|count| count + 1);
        let mut visit_value = |(value, ending): &'a Entry<T>| {
            // The empty key matches `*` but not `**`, which has the same path.
            if (*ending != PathEnding::Truncated && !key.is_empty()) || get_glob(value).matches(key)
            {
                visitor(value);
            }
        };
        let lookup = self.lookup_count.get();
        self.root.visit_prefixes(key, |node, key_suffix| {
            node.visit_values(key_suffix, lookup, &mut visit_value)
        });
    }

    pub fn insert(&mut self, glob: &Glob, value: T) {
        let path = Path::new(glob);
        let mut entry = Some((value, path.ending));
        update_values(&mut self.root, &path.steps, &path.literals, &mut |values| {
            values.extend(entry.take())
        });
    }

    pub fn remove(&mut self, glob: &Glob, should_remove: impl Fn(&T) -> bool) {
        let path = Path::new(glob);
        update_values(&mut self.root, &path.steps, &path.literals, &mut |values| {
            values.retain(|(value, _)| !should_remove(value))
        });
    }
}

impl<T> Node<T> {
    /// `key_suffix` is the part of the key after this node's path.
    #[inline(always)]
    fn visit_values<'a>(
        &'a self,
        key_suffix: &[u8],
        lookup: u64,
        visitor: &mut impl FnMut(&'a Entry<T>),
    ) {
        // A lookup first reaches a node with the longest `key_suffix`, which includes all that a
        // star could match later. So no star is expanded twice.
        let is_first_visit = self.last_lookup.replace(lookup) != lookup;
        for entry @ (_, ending) in &self.values {
            if if *ending == PathEnding::EndOfKey { key_suffix.is_empty() } else { is_first_visit }
            {
                visitor(entry);
            }
        }
        if !self.children.is_empty() {
            self.visit_children(key_suffix, (lookup, is_first_visit), visitor);
        }
    }

    #[inline(never)]
    fn visit_children<'a>(
        &'a self,
        key_suffix: &[u8],
        (lookup, is_first_visit): (u64, bool),
        visitor: &mut impl FnMut(&'a Entry<T>),
    ) {
        // Every wildcard in a path takes a byte or is followed by one.
        let Some(&first_byte) = key_suffix.first() else { return };
        let may_match = |(wildcard, _): &&(Wildcard, _)| match wildcard {
            Wildcard::Star => is_first_visit,
            Wildcard::Run(class, _) => class.contains(first_byte),
        };
        for (wildcard, child) in self.children.iter().filter(may_match) {
            let mut visit_child = |offset| {
                child.visit_prefixes(&key_suffix[offset..], |node, key_suffix| {
                    node.visit_values(key_suffix, lookup, visitor)
                })
            };
            match *wildcard {
                Wildcard::Star => child.visit_start_offsets(key_suffix, visit_child),
                Wildcard::Run(class, len) => {
                    if key_suffix
                        .get(1..len)
                        .is_some_and(|run| run.iter().all(|&byte| class.contains(byte)))
                    {
                        visit_child(len)
                    }
                }
            }
        }
    }
}

/// Passes the values at a path to `apply_update`, and removes the nodes that are empty afterwards.
fn update_values<T>(
    trie: &mut Trie<Node<T>>,
    steps: &[(Vec<u8>, Wildcard)],
    last_literals: &[u8],
    apply_update: &mut dyn FnMut(&mut Vec<Entry<T>>),
) {
    trie.update_values(steps.first().map_or(last_literals, |step| &step.0), |nodes| {
        if nodes.is_empty() {
            *nodes =
                vec![Node { values: Vec::new(), children: Vec::new(), last_lookup: Cell::new(0) }];
        }
        let Node { values, children, .. } = &mut nodes[0];
        if let [(_, wildcard), remaining_steps @ ..] = steps {
            let index =
                children.iter().position(|child| child.0 == *wildcard).unwrap_or_else(|| {
                    children.reserve_exact(1);
                    children.push((wildcard.clone(), Trie::default()));
                    children.len() - 1
                });
            update_values(&mut children[index].1, remaining_steps, last_literals, apply_update);
            children.retain(|(_, child)| !child.is_empty());
        } else {
            apply_update(values);
        }
        if values.is_empty() && children.is_empty() {
            nodes.clear();
        }
    });
}

impl Path {
    /// Each star of the path is followed by at least one atom.
    fn new(glob: &Glob) -> Self {
        let mut path =
            Self { steps: Vec::new(), literals: Vec::new(), ending: PathEnding::EndOfKey };
        for (index, atoms) in glob.list_segments().into_iter().enumerate() {
            path.ending =
                if index > 0 && atoms.is_empty() { PathEnding::Star } else { PathEnding::EndOfKey };
            let max_len = if index == 0 { usize::MAX } else { MAX_UNANCHORED_ATOMS };
            if index > 0 && !atoms.is_empty() {
                path.push_wildcard(Wildcard::Star);
            }
            let is_too_long = atoms.len() > max_len;
            for run in
                atoms[..atoms.len().min(max_len)].chunk_by(|atom, next_atom| atom == next_atom)
            {
                match &run[0] {
                    Atom::Byte(byte) => path.literals.extend(run.iter().map(|_| byte)),
                    Atom::Any => path.push_wildcard(Wildcard::Run(ByteClass::ANY, run.len())),
                    Atom::Class(class) => path.push_wildcard(Wildcard::Run(**class, run.len())),
                }
            }
            if path.steps.len() > MAX_PATH_STEPS {
                path.literals = path.steps.split_off(MAX_PATH_STEPS).swap_remove(0).0;
            } else if !is_too_long {
                continue;
            }
            return Self { ending: PathEnding::Truncated, ..path };
        }
        path
    }

    fn push_wildcard(&mut self, wildcard: Wildcard) {
        self.steps.push((std::mem::take(&mut self.literals), wildcard));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visits_each_matching_pattern_once() {
        let mut rng = fastrand::Rng::with_seed(8);
        let (long_literal, many_steps) = ("a".repeat(63), "?a".repeat(8));
        let pattern_fragments =
            ["a", "b", "ab:", "*", "*", "*", "?", "[ab]", "[^a]", &long_literal, &many_steps];
        let mut generate_text = |fragments: &[&str]| -> String {
            (0..rng.usize(..7)).map(|_| *rng.choice(fragments).unwrap()).collect()
        };
        let (mut trie, mut patterns) = (GlobTrie::default(), Vec::new());
        let (mut match_count, mut truncated_match_count) = (0, 0);
        for _ in 0..2_000 {
            let text = generate_text(&pattern_fragments);
            let pattern = (Glob::new(text.as_bytes()), text);
            if patterns.contains(&pattern) {
                patterns.retain(|other_pattern| *other_pattern != pattern);
                trie.remove(&pattern.0, |other_pattern| *other_pattern == pattern);
            } else {
                trie.insert(&pattern.0, pattern.clone());
                patterns.push(pattern);
            }
            let (key, mut actual) =
                (generate_text(&["a", "b", "ab:", ":", &long_literal]), Vec::new());
            trie.visit_matches(
                key.as_bytes(),
                |pattern| &pattern.0,
                |pattern| actual.push(pattern),
            );
            let mut expected: Vec<_> =
                patterns.iter().filter(|pattern| pattern.0.matches(key.as_bytes())).collect();
            actual.sort_by_key(|pattern| &pattern.1);
            expected.sort_by_key(|pattern| &pattern.1);
            assert_eq!(actual, expected, "{key}");
            match_count += actual.len();
            truncated_match_count += actual
                .iter()
                .filter(|pattern| Path::new(&pattern.0).ending == PathEnding::Truncated)
                .count();
        }
        assert!(match_count > 10_000 && truncated_match_count > 1_000, "{truncated_match_count}");
        patterns
            .iter()
            .for_each(|pattern| trie.remove(&pattern.0, |other_pattern| other_pattern == pattern));
        assert!(trie.root.is_empty());
    }
}
