//! The state that the segmentation rules share.

use crate::audit::cluster::lexer::{self, IdFormat};

/// The next segment of a name, with its length.
#[derive(Clone, Copy)]
pub enum Segment {
    End,
    Literal(usize),
    Id(IdFormat, usize),
}

/// A name, split at the offset to segment.
#[derive(Clone, Copy)]
pub struct NameCursor<'a> {
    /// The index in the `Segmenter`.
    pub index: usize,
    pub prefix: &'a [u8],
    pub remainder: &'a [u8],
    /// The leading letters of `remainder`.
    pub stem: &'a [u8],
    /// The leading letters and digits of `remainder`.
    pub run: &'a [u8],
    pub has_ttl: bool,
}

pub struct Segmenter<'a> {
    pub cursors: Vec<NameCursor<'a>>,
    /// For each cursor, its segment, or `None` while it is pending.
    pub segments: Vec<Option<Segment>>,
}

impl<'a> NameCursor<'a> {
    pub fn new(index: usize, name: &'a [u8], offset: usize, has_ttl: bool) -> Self {
        let (prefix, remainder) = name.split_at(offset);
        let run = &remainder[..lexer::scan_run(remainder)];
        Self { index, prefix, remainder, stem: &run[..lexer::scan_word(run)], run, has_ttl }
    }
}

impl<'a> Segmenter<'a> {
    pub fn iter_pending_names(&self) -> impl Iterator<Item = NameCursor<'a>> {
        self.cursors.iter().copied().filter(|cursor| self.segments[cursor.index].is_none())
    }

    /// Applies `find_segment` to each pending cursor.
    pub fn assign_segments(&mut self, find_segment: impl Fn(&NameCursor<'a>) -> Option<Segment>) {
        for (cursor, segment) in self.cursors.iter().zip(&mut self.segments) {
            *segment = segment.or_else(|| find_segment(cursor));
        }
    }
}
