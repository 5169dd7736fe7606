//! Distinguishes words that are ids, such as user names, from literals.
//!
//! A word is an id if it varies while its context, the text after it, does not. So names are grouped
//! by context, and each group needs enough distinct words. The number depends on how easily
//! unrelated keys give the same structure: `app:user:7` and `app:order:7` are different shapes.

use std::collections::BTreeMap;

use hashbrown::{HashMap, HashSet};

use super::segmenter::{NameCursor, Segment::*, Segmenter};
use crate::audit::cluster::counts::*;
use crate::audit::cluster::lexer::{self, IdFormat};
use crate::audit::thresholds::*;

/// A name whose remainder starts with a word, and the id that this word may start.
type Candidate<'a> = (NameCursor<'a>, &'a [u8]);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Context<'a> {
    End,
    PackedToken(&'a [u8]),
    IdThenWord(&'a [u8]),
    Other,
}

pub fn segment_words(segmenter: &mut Segmenter, follows_word: bool) {
    let has_stem = |cursor: &NameCursor| !cursor.stem.is_empty();
    let cursors: Vec<_> = segmenter.iter_pending_names().filter(has_stem).collect();
    if collect_distinct_items(cursors.iter().map(|cursor| cursor.stem)).len() < MIN_DISTINCT_WORDS {
        return segmenter
            .assign_segments(|cursor| has_stem(cursor).then_some(Literal(cursor.stem.len())));
    }
    let mut literal_stems = HashSet::new();
    for (context, group) in group_by_context(cursors) {
        let is_id_by_stem = classify_stems(&group, context, follows_word);
        for (NameCursor { index, stem, .. }, value) in group {
            match is_id_by_stem.get(stem) {
                Some(true) => segmenter.segments[index] = Some(Id(IdFormat::Text, value.len())),
                Some(false) => _ = literal_stems.insert(stem),
                None => {}
            }
        }
    }
    // Names with the same literal stay in one group, regardless of their context.
    segmenter.assign_segments(|cursor| Some(Literal(literal_stems.get(cursor.stem)?.len())));
}

/// A context that follows too few distinct words counts as `Other`.
fn group_by_context(cursors: Vec<NameCursor>) -> BTreeMap<Context, Vec<Candidate>> {
    let terminators = find_terminators(&cursors);
    let mut candidates = Vec::with_capacity(cursors.len());
    for cursor in cursors {
        let field = &cursor.remainder[..lexer::scan_field(cursor.remainder)];
        let mut words = lexer::iter_separated_words(field);
        let terminator = words.find(|(_, word)| terminators.contains(word));
        let value = terminator.map_or(field, |(offset, _)| &field[..offset]);
        candidates.push((find_context(cursor.remainder, value), (cursor, value)));
    }
    let pairs = candidates.iter().map(|(context, (cursor, _))| (*context, cursor.stem));
    let contexts = collect_distinct_items(pairs).into_iter().map(|(context, _)| context);
    let shared_contexts = collect_frequent_items(contexts, MIN_DISTINCT_WORDS);
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (context, candidate) in candidates {
        let is_shared = context == Context::End || shared_contexts.contains(&context);
        groups.entry(if is_shared { context } else { Context::Other }).or_default().push(candidate);
    }
    groups
}

/// Returns the words that end an id within a field: `_cart` in `ann_cart`, not `_lee` in `ann_lee`.
fn find_terminators<'a>(cursors: &[NameCursor<'a>]) -> HashSet<&'a [u8]> {
    let mut occurrences = Vec::new();
    for NameCursor { prefix, remainder, .. } in cursors {
        let field = &remainder[..lexer::scan_field(remainder)];
        // The separator that delimits the name's fields is less likely to be part of an id.
        for (_, word) in lexer::iter_separated_words(field) {
            let is_delimited =
                prefix.last().map_or(field == *remainder, |&last_byte| last_byte == word[0]);
            occurrences.push((word, is_delimited));
        }
    }
    let separator_counts = count_occurrences(occurrences.iter().map(|(word, _)| word[0]));
    let mut word_counts = count_occurrences(occurrences.into_iter());
    word_counts.retain(|&(word, is_delimited), &mut count| {
        let is_domain = !is_delimited && word[0] == b'.' && lexer::is_top_level_domain(&word[1..]);
        let ratio = if is_delimited { DELIMITED_TERMINATOR_RATIO } else { TERMINATOR_RATIO };
        !is_domain && count >= MIN_REPEAT_COUNT && count * ratio >= separator_counts[&word[0]]
    });
    word_counts.into_keys().map(|(word, _)| word).collect()
}

fn find_context<'a>(remainder: &'a [u8], value: &[u8]) -> Context<'a> {
    // Includes the value's last byte, since a separator at offset 0 would be skipped.
    let tail = &remainder[value.len() - 1..];
    match lexer::iter_separated_words(tail).next() {
        _ if tail[1..].iter().all(u8::is_ascii_punctuation) => Context::End,
        Some((offset, word)) if has_separated_id(&tail[..offset]) || has_separated_id(value) => {
            Context::IdThenWord(word)
        }
        Some((_, word)) => Context::PackedToken(word),
        None => Context::Other,
    }
}

fn has_separated_id(text: &[u8]) -> bool {
    text.split(u8::is_ascii_punctuation).skip(1).any(lexer::is_id)
}

/// Returns, for each stem, whether it starts an id. If the stems of typical frequency are literals,
/// the rarer stems are omitted, since they may be ids among themselves.
fn classify_stems<'a>(
    group: &[Candidate<'a>],
    context: Context,
    follows_word: bool,
) -> HashMap<&'a [u8], bool> {
    let mut stems: HashMap<&[u8], TtlCounts> = HashMap::new();
    for (cursor, _) in group {
        stems.entry(cursor.stem).or_default().add_key(cursor.has_ttl);
    }
    let mut key_counts: Vec<_> = group.iter().map(|(cursor, _)| stems[cursor.stem].total).collect();
    let median = *key_counts.select_nth_unstable(group.len() / 2).1;
    let is_rare = |counts: &TtlCounts| counts.total * MAX_FREQUENCY_RATIO < median;
    let is_frequent = |counts: &TtlCounts| counts.total > median * MAX_FREQUENCY_RATIO;
    let typical_stems: Vec<_> =
        stems.values().filter(|counts| !is_rare(counts) && !is_frequent(counts)).collect();

    let precedes_word = matches!(context, Context::PackedToken(_) | Context::IdThenWord(_));
    let have_mixed_ttls =
        typical_stems.iter().all(|counts| (1..counts.total).contains(&counts.with_ttl));
    let min_stem_count = match context {
        _ if precedes_word && have_mixed_ttls => MIN_DISTINCT_WORDS,
        _ if stems.keys().all(|stem| lexer::is_month(stem)) => MIN_DISTINCT_WORDS,
        Context::PackedToken(_) => MIN_DISTINCT_IDS,
        Context::IdThenWord(_) => MIN_WORDS_BEFORE_ID_AND_WORD,
        _ if follows_word => get_min_final_word_count(group, context),
        // With no other word in the name, a repeated word is the only name of its keys.
        _ if median >= MIN_REPEAT_COUNT => usize::MAX,
        _ => HIGH_CARDINALITY_WORD_COUNT,
    };
    let is_literal = |counts: &TtlCounts| is_frequent(counts) && !precedes_word;
    let mut baseline = TtlCounts::default();
    for (cursor, _) in group.iter().filter(|(cursor, _)| !is_literal(&stems[cursor.stem])) {
        baseline.add_key(cursor.has_ttl);
    }
    let is_high_cardinality = typical_stems.len() >= HIGH_CARDINALITY_WORD_COUNT;
    let ttl_share = baseline.with_ttl as f64 / baseline.total as f64;
    let has_different_ttls = |counts @ &TtlCounts { total, with_ttl }: &TtlCounts| match with_ttl {
        // A rare stem has too few keys for a significance test.
        0 if !is_high_cardinality && is_rare(counts) && baseline.with_ttl > 0 => true,
        0 => (1.0 - ttl_share).powi(total as i32) * (stems.len() as f64) < SIGNIFICANCE_LEVEL,
        1..=MIN_REPEAT_COUNT => false,
        _ => with_ttl as f64 > ttl_share * (MAX_FREQUENCY_RATIO * total) as f64,
    };
    let has_ids = typical_stems.len() >= min_stem_count
        && (is_high_cardinality || !typical_stems.into_iter().any(has_different_ttls));
    let is_id = |counts| has_ids && !is_literal(counts) && !has_different_ttls(counts);
    let decided_stems = stems.iter().filter(|(_, counts)| has_ids || !is_rare(counts));
    decided_stems.map(|(stem, counts)| (*stem, is_id(counts))).collect()
}

/// Returns the distinct words that an id requires if a literal word precedes it and none follows.
fn get_min_final_word_count(group: &[Candidate], context: Context) -> usize {
    let is_majority = |count: usize| 2 * count > group.len();
    let value_count = collect_distinct_items(group.iter().map(|(_, value)| value)).len();
    let is_mostly_unique = context == Context::End && is_majority(value_count);
    if value_count < HIGH_CARDINALITY_WORD_COUNT && !is_mostly_unique {
        // A few repeated values are literals, as in `user:7:email` and `app:order:7`.
        HIGH_CARDINALITY_WORD_COUNT
    } else if is_majority(group.iter().filter(|(_, value)| has_separated_id(value)).count()) {
        // `ann_7` has the same structure as `order_7`.
        MIN_WORDS_BEFORE_FINAL_ID
    } else {
        MIN_DISTINCT_IDS
    }
}
