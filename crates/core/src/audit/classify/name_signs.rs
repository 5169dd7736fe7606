//! Finds the signs for and against a leak in the words of a shape's name.

use memchr::memmem::Finder;

use super::shape_evidence::ShapeEvidence;
use crate::audit::cluster::{IdFormat, ShapeEntry, Slot, Template};
use crate::audit::evidence::Sign;
use crate::audit::thresholds::*;
use crate::audit::words::{WordClass, Words};
use crate::types::KeyType;

/// A word of the second class suggests permanent data only beside a word of the first.
const PERMANENT_QUALIFIERS: [(WordClass, WordClass); 3] = [
    (WordClass::Session, WordClass::DurableSession),
    (WordClass::Disposable, WordClass::DurableCache),
    (WordClass::Limiter, WordClass::LimiterSetting),
];

/// Returns each sign with its description. `is_past` is whether the names have past dates.
pub fn find_name_signs(
    evidence: &ShapeEvidence,
    template: &Template,
    is_past: bool,
) -> Vec<(Sign, String)> {
    let words = Words::from_texts(template.iter_literals());
    let mut signs = Vec::new();
    if let Some((sign, word)) = find_disposable_word(evidence, template, &words, is_past) {
        signs.push((sign, format!("its name has '{word}'")));
    }
    let find_qualifier =
        |(class, qualifier)| words.find_word(class).and(words.find_word(qualifier));
    let find_permanent_qualifier = || PERMANENT_QUALIFIERS.into_iter().find_map(find_qualifier);
    if let Some(word) = words.find_word(WordClass::Permanent).or_else(find_permanent_qualifier) {
        signs.push((Sign::PermanentName, format!("'{word}' suggests permanent data")));
    } else if let Some(purpose) = find_permanent_purpose(evidence, template, &words) {
        signs.push((Sign::PermanentName, format!("related keys suggest {purpose}")));
    }
    let index_class = match evidence.shape_id.partition.key_type {
        KeyType::Set | KeyType::ZSet => Some(WordClass::Index),
        _ => words.find_word(WordClass::Disposable).map(|_| WordClass::CacheIndex),
    };
    if let Some(word) = index_class.and_then(|class| words.find_word(class)) {
        signs.push((Sign::Index, format!("'{word}' suggests an index of other keys")));
    }
    let is_settings = template.has_only_text_ids()
        && evidence.totals.key_count < HIGH_CARDINALITY_WORD_COUNT as u64;
    if is_settings || template.iter_slots().any(|slot| slot.has_permanent_word) {
        signs.push((Sign::MixedNames, "its ids are words, which may name unrelated keys".into()));
    }
    signs
}

fn find_disposable_word(
    evidence: &ShapeEvidence,
    template: &Template,
    words: &Words,
    is_past: bool,
) -> Option<(Sign, String)> {
    let key_type = evidence.shape_id.partition.key_type;
    let is_value = matches!(key_type, KeyType::String | KeyType::Hash);
    let has_ttls = evidence.totals.ttl_count > 0;
    let has_long_ttl = evidence.totals.max_ttl.is_some_and(|ttl| ttl > MAX_SHORT_TTL_MS);
    let has_secret_id = template.iter_slots().any(|slot| is_random_id(slot, MIN_SECRET_ID_LEN));
    let has_random_id = template.has_format(IdFormat::Uuid)
        || template.iter_slots().any(|slot| is_random_id(slot, MIN_LONG_ID_LEN));

    // The data of a past date is final, so a cache may keep it forever. A counter in a cache
    // cannot be computed again.
    let is_permanent_entry = || {
        is_past
            || words.ends_with_class(WordClass::Counter)
            || is_in_shared_store(evidence, template, words)
    };
    // A cache's own state, such as `cache:cursor:<id>`, is small and never has a TTL.
    let is_entry = has_ttls
        || words.ends_with_class(WordClass::Disposable)
        || evidence.stats.scale_bytes(evidence.totals.persistent_bytes)
            >= MIN_CACHE_ENTRY_BYTES * evidence.totals.persistent_count;
    let disposable_word = (words.find_word(WordClass::Disposable))
        .filter(|word| is_entry && !(word.contains("cache") && is_permanent_entry()))
        .or(words.find_word(WordClass::Scratch).filter(|_| has_random_id))
        // Without a short TTL or a date, `tenant:<id>:ratelimit` may be a setting.
        .or(words.find_word(WordClass::Limiter).filter(|_| is_past || has_ttls && !has_long_ttl));
    if is_past && let Some(word) = disposable_word.or(words.find_word(WordClass::Window)) {
        return Some((Sign::DisposableName, word.into()));
    }
    if let Some(word) = disposable_word {
        // A collection may list cache entries, and must then outlive them.
        let sign = if is_value { Sign::DisposableName } else { Sign::ShortLivedName };
        return Some((sign, word.into()));
    }

    // The other words must describe the key itself: `session:<id>:notes` is no session.
    let has_letters = |literal: &&[u8]| literal.iter().any(u8::is_ascii_alphabetic);
    let last_words = Words::from_texts(template.iter_literals().filter(has_letters).last());
    // An overwrite drops a string's TTL, but a hash keeps its own, so its lack may be deliberate.
    let is_string = key_type == KeyType::String;
    let is_short_lived = is_string && !has_long_ttl;
    let is_address =
        template.iter_slots().any(|slot| ADDRESS_ID_LENS.contains(slot.widths.start()));
    let is_expirable = is_string || is_value && has_ttls;
    let has_owner = words.find_word(WordClass::Owner).is_some();
    [
        (WordClass::Session, is_expirable && has_secret_id, Sign::DisposableName),
        (
            WordClass::Nonce,
            is_value && has_ttls && has_random_id && !is_address,
            Sign::DisposableName,
        ),
        (WordClass::Session, is_string, Sign::ShortLivedName),
        (WordClass::Nonce, is_short_lived, Sign::ShortLivedName),
        (WordClass::ShortLived, is_short_lived, Sign::ShortLivedName),
        (WordClass::Temporary, is_short_lived && has_random_id, Sign::ShortLivedName),
        (WordClass::Cart, is_short_lived && has_owner, Sign::ShortLivedName),
        (WordClass::Challenge, is_short_lived && has_secret_id, Sign::ShortLivedName),
        (WordClass::Counter, is_past && !has_long_ttl, Sign::ShortLivedName),
    ]
    .into_iter()
    .filter(|&(_, is_applicable, _)| is_applicable)
    .find_map(|(class, _, sign)| Some((sign, last_words.find_word(class)?.into())))
}

fn is_random_id(slot: &Slot, min_len: usize) -> bool {
    matches!(slot.format, IdFormat::Hex | IdFormat::Token) && *slot.widths.start() >= min_len
}

/// Whether `cache` is in the prefix of a framework's store, where applications also keep permanent
/// data. The framework's name shows that, or a key that a library needs under the same prefix.
fn is_in_shared_store(evidence: &ShapeEvidence, template: &Template, words: &Words) -> bool {
    let has_library_key = |store_prefix: &[u8]| {
        evidence.catalog.shapes().iter().any(|ShapeEntry { partition, template, .. }| {
            partition.db == evidence.shape_id.partition.db
                && partition.library.is_some_and(|id| id.get_pattern().is_kept())
                && template.get_prefix().starts_with(store_prefix)
        })
    };
    let prefix = template.get_prefix();
    words.find_word(WordClass::FrameworkPrefix).is_some()
        || memchr::memmem::find(prefix, b"cache")
            .is_some_and(|offset| has_library_key(&prefix[..offset + "cache".len()]))
}

/// Returns why sessions or cache entries have no TTL, if another shape of their database shows it.
fn find_permanent_purpose(
    evidence: &ShapeEvidence,
    template: &Template,
    words: &Words,
) -> Option<&'static str> {
    let shapes = evidence.catalog.shapes().iter();
    let shapes = shapes.filter(|shape| shape.partition.db == evidence.shape_id.partition.db);
    let contains_text = |shape: &ShapeEntry, finder: &Finder| {
        shape.template.iter_literals().any(|literal| finder.find(literal).is_some())
    };
    let has_ttls = evidence.totals.ttl_count > 0;
    if words.find_word(WordClass::Session).is_some() {
        // Such as `session:<id>:messages` beside `session:<id>`.
        let prefix = template.get_prefix();
        let siblings =
            shapes.clone().filter(|shape| shape.template.get_prefix().starts_with(prefix));
        if Words::from_texts([prefix]).find_word(WordClass::Session).is_some()
            && Words::from_texts(siblings.flat_map(|shape| shape.template.iter_literals()))
                .find_word(WordClass::Conversation)
                .is_some()
        {
            return Some("that these sessions are chats");
        }
        let finder = Finder::new("remember");
        if shapes.clone().any(|shape| contains_text(shape, &finder)) {
            return Some("that some logins are remembered");
        }
    }
    if has_ttls && words.find_word(WordClass::Disposable).is_some() {
        let finder = Finder::new("dirty");
        let mut collections = shapes.filter(|shape| shape.partition.key_type != KeyType::String);
        if collections.any(|shape| contains_text(shape, &finder)) {
            return Some("a write-behind cache with unsaved entries");
        }
    }
    None
}
