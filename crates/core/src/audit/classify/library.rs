//! Identifies the library that a shape belongs to.

use super::shape_evidence::ShapeEvidence;
use crate::audit::cluster::{KeyPartition, Template};
use crate::audit::libraries::{ConfirmationScope, RelatedKeys, RetentionPolicy, is_id_set_name};
use crate::audit::{library_index::LibraryPatternId, thresholds::*};
use crate::types::KeyType;

/// Only a pattern that every key of the shape matches can make it disposable. For `keep`, the
/// shape's sample suffices.
pub fn detect_library(evidence: &ShapeEvidence) -> Option<LibraryPatternId> {
    let KeyPartition { key_type, library, .. } = evidence.shape_id.partition;
    let is_keep_pattern = |id: &LibraryPatternId| id.get_pattern().is_kept();
    let confirmed_id = library.filter(|&id| is_confirmed(evidence, id));
    if confirmed_id.as_ref().is_some_and(is_keep_pattern) || evidence.shape_id.index.is_none() {
        return confirmed_id;
    }
    let related_id = || LibraryPatternId::iter_all().find(|&id| has_related_keys(evidence, id));
    match confirmed_id {
        // A Celery queue may be named like a result, but it has a binding.
        Some(id) if id.get_pattern().confirmation.is_some() => related_id()
            .filter(|related_id| id.iter_siblings().any(|id| id == *related_id))
            .or(Some(id)),
        Some(id) => Some(id),
        None => {
            let ids = LibraryPatternId::find_all(evidence.totals.get_sample_name(), key_type);
            ids.into_iter()
                .filter(is_keep_pattern)
                .find(|&id| is_confirmed(evidence, id))
                .or_else(related_id)
        }
    }
}

/// Returns the pattern whose persistent keys show that the library needs the keys of `id`.
pub fn find_keep_override(
    evidence: &ShapeEvidence,
    id: LibraryPatternId,
) -> Option<LibraryPatternId> {
    id.iter_siblings().find(|&sibling| {
        sibling.get_pattern().retention == RetentionPolicy::KeepWithDependents
            && evidence.related_keys.has_persistent_key(evidence.shape_id.partition.db, sibling)
    })
}

/// Two generic names confirm each other, unless that would make one of them disposable.
fn is_confirmed(evidence: &ShapeEvidence, id: LibraryPatternId) -> bool {
    let Some(scope) = id.get_pattern().confirmation else { return true };
    let db = (scope == ConfirmationScope::SameDb).then_some(evidence.shape_id.partition.db);
    id.iter_siblings().any(|sibling_id| {
        let sibling = sibling_id.get_pattern();
        let is_distinctive = sibling.confirmation.is_none();
        let can_confirm = match id.get_pattern().is_kept() {
            true => is_distinctive || sibling.is_kept(),
            false => is_distinctive && sibling.is_kept(),
        };
        can_confirm && evidence.related_keys.has_library_key(db, sibling_id)
    })
}

/// Identifies keys with a custom name, by the other keys that the library creates.
fn has_related_keys(evidence: &ShapeEvidence, id: LibraryPatternId) -> bool {
    let ShapeEvidence { shape_id, totals, catalog, related_keys, .. } = evidence;
    let (KeyPartition { db, key_type, .. }, name) = (shape_id.partition, totals.get_sample_name());
    let pattern = id.get_pattern();
    let has_key = |prefix: &str, base_name: &[u8], suffix: &str, key_type| {
        let name = [prefix.as_bytes(), base_name, suffix.as_bytes()].concat();
        let template = catalog.find_template(&name, KeyPartition::from_key(&name, db, key_type));
        template.is_some_and(|template| template.get_suffix().ends_with(suffix.as_bytes()))
            || related_keys.may_have_excluded_key(db, &name, key_type)
    };
    let mut field_ends = (1..name.len()).filter(|&end| name[end] == b':');
    match pattern.related_keys.filter(|_| pattern.key_types.contains(&key_type)) {
        Some(RelatedKeys::Suffixes(groups)) => field_ends.take(MAX_QUEUE_NAME_FIELDS).any(|end| {
            let has_suffix = |&(suffix, key_type): &_| has_key("", &name[..end], suffix, key_type);
            groups.iter().all(|suffixes| suffixes.iter().any(has_suffix))
        }),
        Some(RelatedKeys::Prefix(prefix, key_type)) => has_key(prefix, name, "", key_type),
        Some(RelatedKeys::Sibling(sibling, key_type)) => {
            let namespace = &name[..field_ends.next_back().map_or(0, |end| end + 1)];
            let is_word = totals.key_count < MIN_DISTINCT_IDS as u64
                || evidence.get_template().is_some_and(Template::has_only_text_ids);
            is_word && has_key("", namespace, sibling, key_type)
        }
        Some(RelatedKeys::IdSet) => {
            let word = &name[..field_ends.next().unwrap_or(name.len())];
            let has_hashes = || {
                let mut shapes = catalog.shapes().iter();
                shapes.any(|shape| {
                    (shape.partition.db, shape.partition.key_type) == (db, KeyType::Hash)
                        && !shape.template.is_exact()
                        && shape.template.get_prefix().strip_prefix(word) == Some(b":")
                })
            };
            is_id_set_name(word) && has_key("", word, "", KeyType::Set) && has_hashes()
        }
        None => false,
    }
}
