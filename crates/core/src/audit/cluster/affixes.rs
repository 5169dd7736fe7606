//! Finds words that an application has joined to an id whose format also permits them: `_views` in
//! `page:/about_views`, or `secret_` in `otp:secret_ann@example.com`. Such keys are a subshape.

use hashbrown::HashMap;
use xxhash_rust::xxh3::xxh3_64;

use super::byte_set::ByteSet;
use super::counts::{TtlCounts, collect_distinct_items};
use super::lexer::{self, IdFormat};
use crate::audit::thresholds::*;

/// A word with its separator. It precedes an email address, and follows any other id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Affix<'a> {
    pub text: &'a [u8],
    pub is_prefix: bool,
}

impl<'a> Affix<'a> {
    /// Returns the affix of `id`, if the remainder is still an id of this `format`.
    pub fn from_id(format: IdFormat, id: &'a [u8]) -> Option<Self> {
        let (text, is_valid) = match format {
            IdFormat::Email => {
                let (text, remainder) = id.split_at_checked(lexer::scan_word(id) + 1)?;
                let has_separator = get_separators(format).contains(text.last()?);
                (text, has_separator && lexer::scan_email(remainder).is_some())
            }
            IdFormat::Url | IdFormat::Text => {
                let ends_word = |byte: &u8| byte.is_ascii() && !byte.is_ascii_alphabetic();
                let (remainder, text) = id.split_at(id.iter().rposition(ends_word)?);
                let is_word = text[0].is_ascii_punctuation()
                    && !remainder.is_empty()
                    && lexer::scan_word(&text[1..]) + 1 == text.len();
                (
                    text,
                    is_word && (format == IdFormat::Text || lexer::scan_url(remainder).is_some()),
                )
            }
            _ => return None,
        };
        (is_valid && text.len() > 1).then_some(Self { text, is_prefix: format == IdFormat::Email })
    }

    pub fn get_separator(self) -> u8 {
        self.text[if self.is_prefix { self.text.len() - 1 } else { 0 }]
    }

    /// Returns the component of `id` that is adjacent to the affix. If it is constant, the two are
    /// a compound word, as in `/line_items` or `no-reply@`.
    fn find_adjacent_component(self, id: &[u8]) -> Option<&[u8]> {
        if self.is_prefix {
            return id[self.text.len()..].split(|byte| *byte == b'@').next();
        }
        let remainder = &id[..id.len() - self.text.len()];
        remainder.rsplit(|byte| b"/?&=".contains(byte)).find(|component| !component.is_empty())
    }
}

/// Returns the separators at which a repeated word alone indicates a subshape. Many URLs end in
/// `.html` or `/edit`, so only a difference in TTLs can separate those.
fn get_separators(format: IdFormat) -> &'static [u8] {
    match format {
        IdFormat::Email => b"_-.",
        IdFormat::Url => b"_-#",
        _ => b"",
    }
}

/// Returns the separators with few distinct affixes in `ids`, where a subshape may be unsampled.
pub fn find_rare_separators(format: IdFormat, ids: &[&[u8]]) -> ByteSet {
    let is_rare = |&separator: &u8| {
        let affixes = ids.iter().filter_map(|id| Affix::from_id(format, id));
        let affixes = affixes.filter(|affix| affix.get_separator() == separator);
        collect_distinct_items(affixes).len() < MIN_DISTINCT_IDS
    };
    get_separators(format).iter().copied().filter(is_rare).collect()
}

/// The keys with each affix, at one id position of one shape.
#[derive(Default)]
pub struct AffixStats(HashMap<Vec<u8>, AffixUsage>);

#[derive(Default)]
struct AffixUsage {
    counts: TtlCounts,
    /// Up to `MIN_REPEAT_COUNT` distinct hashes each.
    id_hashes: Vec<u64>,
    adjacent_hashes: Vec<u64>,
}

impl AffixStats {
    pub fn add_id(&mut self, format: IdFormat, id: &[u8], has_ttl: bool) {
        let Some(affix) = Affix::from_id(format, id) else { return };
        let usage = self.0.entry_ref(affix.text).or_default();
        usage.counts.add_key(has_ttl);
        let component = affix.find_adjacent_component(id).unwrap_or_default();
        for (hashes, value) in [(&mut usage.id_hashes, id), (&mut usage.adjacent_hashes, component)]
        {
            if hashes.len() < MIN_REPEAT_COUNT && !hashes.contains(&xxh3_64(value)) {
                hashes.push(xxh3_64(value));
            }
        }
    }

    pub fn count_affixes(&self) -> usize {
        self.0.len()
    }

    /// Returns the affixes that define subshapes, sorted. `shape` counts all keys of the shape.
    ///
    /// Either the keys with the affix or the others must have no TTL: if the application expires
    /// both, one rule harms neither. The affix must also be unusual, or the difference significant.
    pub fn find_subshape_affixes(&self, format: IdFormat, shape: TtlCounts) -> Vec<Affix<'_>> {
        let is_prefix = format == IdFormat::Email;
        let usages = self.0.iter().map(|(text, usage)| (Affix { text, is_prefix }, usage));
        let mut totals_by_separator: HashMap<u8, (usize, usize)> = HashMap::new();
        for (affix, usage) in usages.clone() {
            let (affix_count, key_count) =
                totals_by_separator.entry(affix.get_separator()).or_default();
            (*affix_count, *key_count) = (*affix_count + 1, *key_count + usage.counts.total);
        }
        let is_subshape = |(affix, usage): &(Affix, &AffixUsage)| {
            let (affix_count, key_count) = totals_by_separator[&affix.get_separator()];
            let is_unusual_affix = get_separators(format).contains(&affix.get_separator())
                && (affix_count < MIN_DISTINCT_IDS
                    || usage.counts.total * DOMINANT_AFFIX_RATIO > key_count)
                && (usage.adjacent_hashes.len() >= MIN_REPEAT_COUNT
                    || lexer::is_metadata_name(affix.text));
            let other_counts = TtlCounts {
                total: shape.total.saturating_sub(usage.counts.total),
                with_ttl: shape.with_ttl.saturating_sub(usage.counts.with_ttl),
            };
            [usage.counts, other_counts].into_iter().filter(|subset| subset.with_ttl == 0).any(
                |subset| {
                    let p_value = estimate_no_ttl_probability(subset, shape) * self.0.len() as f64;
                    is_unusual_affix
                        || usage.id_hashes.len() >= MIN_REPEAT_COUNT && p_value < SIGNIFICANCE_LEVEL
                },
            )
        };
        let mut affixes: Vec<_> = usages.filter(is_subshape).map(|(affix, _)| affix).collect();
        affixes.sort_unstable();
        affixes
    }
}

/// Returns an upper bound on the probability that randomly assigned TTLs all miss `subset`.
fn estimate_no_ttl_probability(subset: TtlCounts, shape: TtlCounts) -> f64 {
    let compute_bound = |hit_count: usize, trial_count: usize| {
        (1.0 - hit_count as f64 / shape.total as f64).powf(trial_count as f64)
    };
    compute_bound(subset.total, shape.with_ttl).min(compute_bound(shape.with_ttl, subset.total))
}
