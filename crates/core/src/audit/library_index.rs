//! Finds the library patterns that match a key, at a cost that does not depend on their number.
//!
//! Each glob has a gram: four bytes that every matching name contains. Only the globs whose gram
//! occurs in a name are tried. An automaton would take more memory than the rest of an audit.

use std::sync::LazyLock;

use super::libraries::{LIBRARIES, Library, LibraryPattern};
use super::thresholds::{GRAM_FILTER_BITS, NAME_HEAD_LEN};
use crate::policy::glob::Glob;
use crate::types::{KeyType, KeyTypeSet};

/// Identifies a pattern of [`LIBRARIES`]. A lower id takes precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LibraryPatternId {
    needs_confirmation: bool,
    library_index: u8,
    pattern_index: u8,
}

/// Consecutive bytes of a name. Zero bytes precede the name, so a short prefix also has one.
type Gram = u32;

struct IndexedGlob {
    gram: Option<Gram>,
    id: LibraryPatternId,
    key_types: KeyTypeSet,
    glob: Glob,
}

struct LibraryIndex {
    /// Sorted by `gram`.
    globs: Vec<IndexedGlob>,
    /// The leading `globs`, which have no gram, and the types that they apply to.
    unindexed_count: usize,
    unindexed_types: KeyTypeSet,
    /// By the hash of a gram, the types for which a glob may have that gram.
    types_by_gram: Box<[KeyTypeSet; 1 << GRAM_FILTER_BITS]>,
}

static INDEX: LazyLock<LibraryIndex> = LazyLock::new(LibraryIndex::new);

/// Whether the key's name and type alone give its shape the advice `keep`.
pub fn is_kept_by_library(name: &[u8], key_type: KeyType) -> bool {
    LibraryPatternId::from_key(name, key_type)
        .is_some_and(|id| !id.needs_confirmation && id.get_pattern().is_kept())
}

impl LibraryPatternId {
    pub fn iter_all() -> impl Iterator<Item = Self> {
        LIBRARIES.iter().zip(0..).flat_map(|(library, library_index)| {
            library.patterns.iter().zip(0..).map(move |(pattern, pattern_index)| {
                let needs_confirmation = pattern.confirmation.is_some();
                Self { needs_confirmation, library_index, pattern_index }
            })
        })
    }

    /// Returns the matching pattern that takes precedence.
    pub fn from_key(name: &[u8], key_type: KeyType) -> Option<Self> {
        let mut best_id: Option<Self> = None;
        INDEX.visit_candidates(name, key_type, |&IndexedGlob { id, ref glob, .. }| {
            if best_id.is_none_or(|best_id| id < best_id) && glob.matches(name) {
                best_id = Some(id);
            }
        });
        best_id
    }

    /// Returns every matching pattern, by precedence.
    pub fn find_all(name: &[u8], key_type: KeyType) -> Vec<Self> {
        let mut ids = Vec::new();
        INDEX.visit_candidates(name, key_type, |candidate| {
            ids.extend(candidate.glob.matches(name).then_some(candidate.id));
        });
        ids.sort_unstable();
        ids
    }

    pub fn get_library(self) -> &'static Library {
        &LIBRARIES[usize::from(self.library_index)]
    }

    pub fn get_pattern(self) -> &'static LibraryPattern {
        &self.get_library().patterns[usize::from(self.pattern_index)]
    }

    /// Yields the other patterns of the same library.
    pub fn iter_siblings(self) -> impl Iterator<Item = Self> {
        Self::iter_all().filter(move |id| id.library_index == self.library_index && *id != self)
    }
}

impl LibraryIndex {
    fn new() -> Self {
        let mut globs = Vec::new();
        for id in LibraryPatternId::iter_all() {
            let pattern = id.get_pattern();
            let key_types =
                pattern.key_types.iter().copied().fold(KeyTypeSet::NONE, KeyTypeSet::with_type);
            for glob in pattern.globs.split_whitespace().map(|text| Glob::new(text.as_bytes())) {
                globs.push(IndexedGlob { gram: select_gram(&glob), id, key_types, glob });
            }
        }
        globs.sort_by_key(|glob| (glob.gram, glob.id));
        globs.shrink_to_fit();
        let mut types_by_gram = Box::new([KeyTypeSet::NONE; 1 << GRAM_FILTER_BITS]);
        let mut unindexed_types = KeyTypeSet::NONE;
        for glob in &globs {
            let types =
                glob.gram.map_or(&mut unindexed_types, |gram| &mut types_by_gram[hash_gram(gram)]);
            *types = types.union(glob.key_types);
        }
        let unindexed_count = globs.partition_point(|glob| glob.gram.is_none());
        Self { globs, unindexed_count, unindexed_types, types_by_gram }
    }

    /// Visits every glob for `key_type` that matches `name`, and some that do not.
    #[inline]
    fn visit_candidates(
        &self,
        name: &[u8],
        key_type: KeyType,
        mut visit_glob: impl FnMut(&IndexedGlob),
    ) {
        let has_type = |glob: &&IndexedGlob| glob.key_types.contains(key_type);
        if self.unindexed_types.contains(key_type) {
            self.globs[..self.unindexed_count].iter().filter(has_type).for_each(&mut visit_glob);
        }
        let grams = name.iter().scan(0, |gram, byte| {
            *gram = append_byte(*gram, byte);
            Some(*gram)
        });
        let mut visited_starts = Vec::new();
        for gram in grams.filter(|&gram| self.types_by_gram[hash_gram(gram)].contains(key_type)) {
            let start = self.globs.partition_point(|glob| glob.gram < Some(gram));
            let globs = self.globs[start..].iter().take_while(|glob| glob.gram == Some(gram));
            // A long name that repeats a gram would otherwise take quadratic time.
            if name.len() > NAME_HEAD_LEN && globs.clone().next().is_some() {
                if visited_starts.contains(&start) {
                    continue;
                }
                visited_starts.push(start);
            }
            globs.filter(has_type).for_each(&mut visit_glob);
        }
    }
}

/// Uses the glob's longest literal, or else its prefix.
fn select_gram(glob: &Glob) -> Option<Gram> {
    const GRAM_LEN: usize = size_of::<Gram>();
    let longest_run = glob.get_literal_runs().into_iter().max_by_key(Vec::len)?;
    let bytes = if longest_run.len() >= GRAM_LEN { longest_run } else { glob.get_prefix() };
    // The middle of a literal is less likely than its ends to be a common word or a separator.
    let middle_bytes = &bytes[bytes.len().saturating_sub(GRAM_LEN) / 2..];
    (!middle_bytes.is_empty()).then(|| middle_bytes.iter().take(GRAM_LEN).fold(0, append_byte))
}

fn append_byte(gram: Gram, byte: &u8) -> Gram {
    gram << u8::BITS | Gram::from(*byte)
}

/// Fibonacci hashing.
fn hash_gram(gram: Gram) -> usize {
    (gram.wrapping_mul(0x9e37_79b1) >> (Gram::BITS - GRAM_FILTER_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_index_finds_every_glob() {
        for id in LibraryPatternId::iter_all() {
            let pattern = id.get_pattern();
            for (text, filler) in pattern.globs.split_whitespace().zip(["", "app:x"].iter().cycle())
            {
                let name = text.replace("[0-9]", "7").replace("[A-Z]", "A").replace('?', "0");
                let name = Glob::new(name.replace('*', filler).as_bytes());
                let ids = LibraryPatternId::find_all(&name.get_prefix(), pattern.key_types[0]);
                assert!(ids.contains(&id), "{text}");
            }
        }
    }
}
