//! The shapes found so far.

use std::cmp::Reverse;

use super::shape_index::ShapeIndex;
use super::template::{NameMatch, Template, truncate_name};
use crate::audit::library_index::LibraryPatternId;
use crate::audit::thresholds::{MAX_PREFIX_WORD_LEN, MAX_SHAPE_COUNT};
use crate::policy::rule::escape_bytes;
use crate::types::{Db, KeyType};

/// Keys of different partitions never share a shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyPartition {
    pub db: Db,
    pub key_type: KeyType,
    pub library: Option<LibraryPatternId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeId {
    pub partition: KeyPartition,
    /// The index in the catalog, or `None` for the partition's unclassified keys.
    pub index: Option<usize>,
}

pub struct ShapeEntry {
    pub partition: KeyPartition,
    pub template: Template,
    pub round_number: usize,
}

#[derive(Default)]
pub struct Catalog {
    shapes: Vec<ShapeEntry>,
    /// The total length of each shape's literals.
    literal_lens: Vec<usize>,
    index: ShapeIndex,
}

impl KeyPartition {
    pub fn from_key(name: &[u8], db: Db, key_type: KeyType) -> Self {
        Self { db, key_type, library: LibraryPatternId::from_key(name, key_type) }
    }
}

impl Catalog {
    pub fn shapes(&self) -> &[ShapeEntry] {
        &self.shapes
    }

    pub fn is_full(&self) -> bool {
        self.shapes.len() >= MAX_SHAPE_COUNT
    }

    pub fn add_shape(&mut self, shape: ShapeEntry) {
        self.literal_lens.push(shape.template.iter_literals().map(<[u8]>::len).sum());
        self.index.add_shape(&shape.template, self.shapes.len());
        self.shapes.push(shape);
    }

    /// Replaces `candidates` with the index of each shape whose template or patterns may match `name`.
    pub fn find_candidates(&self, name: &[u8], candidates: &mut Vec<usize>) {
        self.index.find_candidates(name, candidates);
    }

    /// Returns the shape index of `name`.
    pub fn find_shape(&self, name: &[u8], partition: KeyPartition) -> Option<usize> {
        let (name, mut candidates) = (truncate_name(name), Vec::new());
        self.find_candidates(&name, &mut candidates);
        self.match_shape(&name, partition, &candidates).map(|(index, _)| index)
    }

    /// Returns the shape index of a truncated `name` among its `candidates`, and the match.
    /// The earliest round takes precedence, so that a key keeps its shape across passes; then
    /// the longest literals.
    pub fn match_shape<'a>(
        &self,
        name: &'a [u8],
        partition: KeyPartition,
        candidates: &[usize],
    ) -> Option<(usize, NameMatch<'a>)> {
        let (mut best_rank, mut best_match) = (None, None);
        for &index in candidates {
            let shape = &self.shapes[index];
            let name_match =
                (shape.partition == partition).then(|| shape.template.match_name(name));
            let Some(name_match) = name_match.flatten() else { continue };
            let literal_len = Reverse(self.literal_lens[index]);
            let rank = (shape.round_number, literal_len, name_match.has_unsampled_width, index);
            if best_rank.is_none_or(|best_rank| rank < best_rank) {
                (best_rank, best_match) = (Some(rank), Some((index, name_match)));
            }
        }
        best_match
    }

    pub fn get_template(&self, shape_id: ShapeId) -> Option<&Template> {
        Some(&self.shapes[shape_id.index?].template)
    }

    pub fn find_template(&self, name: &[u8], partition: KeyPartition) -> Option<&Template> {
        Some(&self.shapes[self.find_shape(name, partition)?].template)
    }

    /// Returns `name` with its ids masked. Of an unclassified name, only the first word remains.
    pub fn mask_name(&self, name: &[u8], partition: KeyPartition) -> String {
        if let Some(template) = self.find_template(name, partition) {
            return template.format_masked_name();
        }
        let head = name.iter().take(MAX_PREFIX_WORD_LEN);
        let word_len = head.take_while(|byte| byte.is_ascii_alphabetic()).count();
        let is_delimited = name.get(word_len).is_some_and(u8::is_ascii_punctuation);
        escape_bytes(if is_delimited { &name[..=word_len] } else { &[] }) + "<id>"
    }
}
