//! Segments random ids, such as digests, base64 and ULIDs.
//!
//! Most are unambiguous, but among thousands a few resemble a number or a word. So the unambiguous
//! values define a [`Slot`], which then decides the ambiguous ones.

use hashbrown::{HashMap, HashSet};

use super::segmenter::{NameCursor, Segment::*, Segmenter};
use crate::audit::cluster::counts::{
    collect_distinct_items, collect_frequent_items, count_occurrences,
};
use crate::audit::cluster::lexer::{self, IdFormat};
use crate::audit::{cluster::slot::Slot, thresholds::*};

pub fn segment_tokens(segmenter: &mut Segmenter) {
    segment_concatenated_stems(segmenter);
    segment_ids(segmenter, IdFormat::Token, |run| lexer::is_random(run) && !lexer::is_hex(run));
    segment_ids(segmenter, IdFormat::Hex, lexer::is_hex);
}

/// Segments `session` in `session3fa85f64`: leading letters that many tokens share.
fn segment_concatenated_stems(segmenter: &mut Segmenter) {
    let may_contain_id = |cursor: &NameCursor| {
        cursor.stem.len() > MAX_WORD_LEN || lexer::has_letter_after_digit(cursor.run)
    };
    let cursors = segmenter.iter_pending_names().filter(may_contain_id);
    let tokens = collect_distinct_items(cursors.map(|cursor| get_base64_prefix(cursor.remainder)));
    let mut tokens_by_head: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
    for token in tokens.iter().filter(|token| lexer::scan_word(token) >= MIN_STEM_LEN) {
        tokens_by_head.entry(&token[..MIN_STEM_LEN]).or_default().push(token);
    }
    let mut stems_by_head = HashMap::new();
    for (head, group) in tokens_by_head {
        let runs =
            collect_distinct_items(group.iter().map(|token| &token[..lexer::scan_run(token)]));
        let are_ids = runs.iter().all(|run| lexer::is_id(run));
        let min_run_count = if are_ids { MIN_REPEAT_COUNT } else { MIN_DISTINCT_IDS };
        if runs.len() >= min_run_count && LITERAL_STEM_RATIO * group.len() >= tokens.len() {
            let lengths =
                group.iter().map(|token| count_common_letters(group[0].iter(), token.iter()));
            let widths = collect_distinct_items(group.iter().map(|token| token.len()));
            stems_by_head.insert(head, (&group[0][..lengths.min().unwrap_or(0)], widths));
        }
    }
    segmenter.assign_segments(|cursor| {
        let (stem, widths) = stems_by_head.get(cursor.run.get(..MIN_STEM_LEN)?)?;
        let has_width = widths.contains(&get_base64_prefix(cursor.remainder).len());
        (has_width && cursor.run.starts_with(stem)).then_some(Literal(stem.len()))
    });
}

fn segment_ids(segmenter: &mut Segmenter, format: IdFormat, is_unambiguous: fn(&[u8]) -> bool) {
    let cursors: Vec<_> =
        segmenter.iter_pending_names().filter(|cursor| is_unambiguous(cursor.run)).collect();
    if cursors.is_empty() {
        return;
    }
    let terminators = Terminators::new(format, cursors.iter().map(|cursor| cursor.remainder));
    let ids: Vec<_> =
        cursors.iter().map(|cursor| terminators.extract_id(cursor.remainder)).collect();
    let slot = Slot::from_values(format, ids.clone(), None);
    let has_distinct_ids = collect_distinct_items(ids.iter()).len() >= MIN_DISTINCT_IDS;

    let stem_counts = count_occurrences(segmenter.iter_pending_names().map(|cursor| cursor.stem));
    let min_word_count = MIN_REPEAT_COUNT.max(ids.len() / LITERAL_WORD_RATIO);
    let is_word = |stem: &[u8]| stem.len() >= MIN_STEM_LEN && stem_counts[stem] >= min_word_count;
    let is_digest = |run: &[u8]| run.len() >= MIN_LONG_ID_LEN && lexer::is_hex(run);
    let (mut numbers, other_ids): (Vec<_>, Vec<_>) = (segmenter.iter_pending_names())
        .filter(|cursor| {
            !is_unambiguous(cursor.run) && !is_digest(cursor.run) && !is_word(cursor.stem)
        })
        .map(|cursor| (cursor.index, terminators.extract_id(cursor.remainder)))
        .filter(|(_, id)| slot.widths.contains(&id.len()))
        .partition(|(_, id)| lexer::scan_digits(id) == id.len());

    // Short unambiguous values may be the few user names or codes that appear random by chance.
    let max_ambiguous_count = MAX_AMBIGUOUS_TOKEN_RATIO * ids.len();
    let is_mostly_unambiguous = other_ids.len() <= max_ambiguous_count;
    if numbers.len() > max_ambiguous_count {
        numbers.clear();
    }
    let accepted_ids =
        numbers.into_iter().chain(other_ids).filter(|(_, id)| slot.accepts_value(id));
    for (index, id) in cursors.iter().map(|cursor| cursor.index).zip(ids).chain(accepted_ids) {
        let is_wide_hex = format == IdFormat::Hex && id.len() >= MIN_RESTRICTED_ID_LEN;
        if id.len() >= MIN_LONG_ID_LEN || is_mostly_unambiguous && (has_distinct_ids || is_wide_hex)
        {
            segmenter.segments[index] = Some(Id(format, id.len()));
        }
    }
}

/// Where ids end. Base64 contains `-`, `_` and `/`, so a separator ends an id only if it recurs.
struct Terminators<'a> {
    format: IdFormat,
    /// Separators at a constant offset.
    separators: HashSet<(usize, u8)>,
    /// Words, including the separator before them.
    words: HashSet<&'a [u8]>,
    /// Words that follow the id without a separator, by their last `MIN_STEM_LEN` letters.
    suffixes: HashMap<&'a [u8], &'a [u8]>,
}

impl<'a> Terminators<'a> {
    fn new(format: IdFormat, texts: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut terminators =
            Self { format, separators: [].into(), words: [].into(), suffixes: [].into() };
        let tokens = collect_distinct_items(texts.map(|text| terminators.extract_id(text)));
        let separators = tokens.iter().flat_map(|token| iter_separators(token));
        let min_count = (tokens.len() / LITERAL_SEPARATOR_RATIO).max(MIN_REPEAT_COUNT + 1);
        terminators.separators = collect_frequent_items(separators, min_count);
        let words = tokens.iter().flat_map(|token| lexer::iter_separated_words(token));
        let words = words.map(|(_, word)| word).filter(|word| word.len() > MIN_STEM_LEN);
        terminators.words = collect_frequent_items(words, tokens.len().clamp(2, MIN_REPEAT_COUNT));

        let ids = collect_distinct_items(tokens.iter().map(|token| terminators.extract_id(token)));
        let mut ids_by_tail: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
        for (id, tail) in ids.iter().filter_map(|id| Some((id, id.last_chunk::<MIN_STEM_LEN>()?))) {
            if tail.iter().all(u8::is_ascii_alphabetic) {
                ids_by_tail.entry(tail).or_default().push(id);
            }
        }
        for (tail, group) in ids_by_tail {
            let lengths =
                group.iter().map(|id| count_common_letters(group[0].iter().rev(), id.iter().rev()));
            let suffix = &group[0][group[0].len() - lengths.min().unwrap_or(0)..];
            // Hex letters recur by chance more often.
            let is_hex = suffix.iter().all(u8::is_ascii_hexdigit);
            let min_count = if is_hex { MIN_DISTINCT_IDS } else { MIN_REPEAT_COUNT };
            if group.len() >= min_count.max(ids.len() / LITERAL_SUFFIX_RATIO) {
                terminators.suffixes.insert(tail, suffix);
            }
        }
        terminators
    }

    fn extract_id<'t>(&self, text: &'t [u8]) -> &'t [u8] {
        let token = match self.format {
            IdFormat::Token => get_base64_prefix(text),
            _ => &text[..lexer::scan_while(text, u8::is_ascii_alphanumeric)],
        };
        let is_terminator = |&(offset, byte): &(usize, u8)| {
            let word = &token[offset..=offset + lexer::scan_word(&token[offset + 1..])];
            offset > 0 && (self.separators.contains(&(offset, byte)) || self.words.contains(word))
        };
        let terminator = iter_separators(token).find(is_terminator);
        let id = terminator.map_or(token, |(offset, _)| &token[..offset]);
        let suffix = id.last_chunk::<MIN_STEM_LEN>().and_then(|tail| self.suffixes.get(&tail[..]));
        suffix.and_then(|suffix| id.strip_suffix(*suffix)).filter(|id| !id.is_empty()).unwrap_or(id)
    }
}

fn get_base64_prefix(text: &[u8]) -> &[u8] {
    &text[..lexer::scan_while(text, |byte| byte.is_ascii_alphanumeric() || b"-_+/=".contains(byte))]
}

/// Yields each separator with its offset. `=` is base64 padding, not a separator.
fn iter_separators(token: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    (0..)
        .zip(token.iter().copied())
        .filter(|(_, byte)| byte.is_ascii_punctuation() && *byte != b'=')
}

fn count_common_letters<'a, I: Iterator<Item = &'a u8>>(left_bytes: I, right_bytes: I) -> usize {
    left_bytes
        .zip(right_bytes)
        .take_while(|(byte, other_byte)| byte == other_byte && byte.is_ascii_alphabetic())
        .count()
}
