//! Determines the next segment, a literal or an id, of each name in a group with a common prefix.

mod segmenter;
mod tokens;
mod words;

use super::counts::count_occurrences;
use super::lexer::{self, IdFormat};
use crate::audit::thresholds::*;
pub use segmenter::{NameCursor, Segment};
use segmenter::{Segment::*, Segmenter};

/// Returns a segment for at least one cursor. The caller segments the others again, as a group.
/// The common prefix contains `id_count` ids, and a literal word if `follows_word`.
pub fn segment_names(
    cursors: Vec<NameCursor>,
    follows_word: bool,
    id_count: usize,
) -> Vec<Option<Segment>> {
    let mut segmenter = Segmenter { segments: vec![None; cursors.len()], cursors };
    segmenter.assign_segments(|cursor| match cursor.remainder.len() {
        0 => Some(End),
        len if id_count >= MAX_TEMPLATE_ID_COUNT => Some(Id(IdFormat::Remainder, len)),
        _ => Some(Id(IdFormat::Uuid, lexer::scan_uuid(cursor.remainder)?)),
    });
    segment_binary_ids(&mut segmenter);
    segmenter.assign_segments(|cursor| match lexer::scan_address(cursor.remainder) {
        Some(len) => Some(Id(IdFormat::Address, len)),
        None if !lexer::is_url_start(cursor.prefix, cursor.remainder) => None,
        None => Some(Id(IdFormat::Url, lexer::scan_url(cursor.remainder)?)),
    });
    segment_emails(&mut segmenter);
    tokens::segment_tokens(&mut segmenter);
    words::segment_words(&mut segmenter, follows_word);
    segmenter.assign_segments(|cursor| match lexer::scan_digits(cursor.remainder) {
        0 => cursor.stem.is_empty().then_some(Literal(1)),
        len => Some(Id(IdFormat::Number, len)),
    });
    segmenter.segments
}

/// Segments binary ids one byte at a time, since they may contain any separator.
fn segment_binary_ids(segmenter: &mut Segmenter) {
    let is_binary =
        |cursor: &NameCursor| cursor.run.is_empty() && !matches!(cursor.remainder[0], b' '..=b'~');
    let first_bytes =
        segmenter.iter_pending_names().filter(is_binary).map(|cursor| cursor.remainder[0]);
    let binary_counts = count_occurrences(first_bytes);
    let is_random = binary_counts.len() >= MIN_DISTINCT_IDS;
    // After two zero bytes comes a byte of an integer, even if it has few distinct values.
    let is_integer = segmenter.iter_pending_names().all(|cursor| cursor.prefix.ends_with(b"\0\0"));
    if is_random || is_integer && binary_counts.len() > 1 {
        let binary_count: usize = binary_counts.values().sum();
        let max_count = LITERAL_BYTE_RATIO * binary_count / binary_counts.len() + MIN_REPEAT_COUNT;
        let counts =
            count_occurrences(segmenter.iter_pending_names().map(|cursor| cursor.remainder[0]));
        segmenter.assign_segments(|cursor| {
            let is_literal = counts[&cursor.remainder[0]] > max_count;
            (!is_literal && (is_random || is_binary(cursor))).then_some(Id(IdFormat::Byte, 1))
        });
    }
    // Serializers such as Java's write a string's length before it.
    segmenter.assign_segments(|cursor| {
        let (&len, string) = cursor.remainder.split_first()?;
        let is_length =
            len > 0 && usize::from(len) == string.len() && cursor.prefix.ends_with(b"\0");
        is_length.then_some(Id(IdFormat::Byte, 1))
    });
}

/// In `otp_ann@example.com`, only its frequency shows that `otp_` is not part of the address.
fn segment_emails(segmenter: &mut Segmenter) {
    let emails = segmenter
        .iter_pending_names()
        .filter(|cursor| lexer::scan_email(cursor.remainder).is_some());
    let stem_counts = count_occurrences(emails.map(|cursor| cursor.stem));
    let mut counts: Vec<usize> = stem_counts.values().copied().collect();
    counts.sort_unstable();
    // A stem is a literal if it has a large share of the keys that remain after more frequent stems.
    let (mut remaining_count, mut min_literal_count) = (counts.iter().sum::<usize>(), usize::MAX);
    while let Some(count @ MIN_REPEAT_COUNT..) = counts.pop()
        && count * MIN_DISTINCT_IDS > remaining_count
    {
        (remaining_count, min_literal_count) = (remaining_count - count, count);
    }
    segmenter.assign_segments(|&NameCursor { remainder, stem, .. }| {
        let len = lexer::scan_email(remainder)?;
        let is_literal =
            stem_counts[stem] >= min_literal_count && b"_-.".contains(&remainder[stem.len()]);
        Some(if is_literal { Literal(stem.len()) } else { Id(IdFormat::Email, len) })
    });
}
