//! Derives a shape's advice from its library and its signs.

use super::library::{detect_library, find_keep_override};
use super::shape_evidence::ShapeEvidence;
use super::signs::Signs;
use crate::audit::evidence::Sign::{self, *};
use crate::audit::libraries::RetentionPolicy;
use crate::audit::library_index::LibraryPatternId;
use crate::audit::report::Advice;

/// A shape is a leak if it has no sign against, and one sign of each group of a combination.
///
/// TTLs, dates and idle times alone never suffice: an order that expires only while it is unpaid
/// has all three.
const LEAK_COMBINATIONS: &[&[&[Sign]]] = &[
    &[&[DisposableName], &[MostlyTtl, SomeTtl, PastWindow, LongIdle]],
    &[&[ShortLivedName], &[MostlyTtl, SomeTtl]],
    &[&[Recreated], &[MostlyTtl, SomeTtl, DisposableName, ShortLivedName, PastWindow, LongIdle]],
];

pub struct Recommendation {
    pub advice: Advice,
    /// Sorted.
    pub signs: Vec<Sign>,
    pub reason: String,
    /// What to ask the owner of an `unknown` shape.
    pub question: Option<&'static str>,
    pub library: Option<LibraryPatternId>,
    /// The verify stage sets these two, and may append to `reason`.
    pub pattern: String,
    pub rule: Option<String>,
}

impl Recommendation {
    pub fn format_reason(&self) -> String {
        match self.question {
            Some(question) => format!("{}; ask its owner: {question}", self.reason),
            None => self.reason.clone(),
        }
    }
}

pub fn classify_shape(evidence: &ShapeEvidence) -> Recommendation {
    let (library, template) = (detect_library(evidence), evidence.get_template());
    let mut signs =
        template.map(|template| Signs::from_evidence(evidence, template)).unwrap_or_default();
    library.inspect(|&id| add_library_sign(&mut signs, evidence, id));
    signs.0.sort_by_key(|(sign, _)| *sign);

    // What could not be read may show that the application needs the keys. Keys in use may be
    // the application's own, if only a generic name identifies their library.
    let is_generic = library.is_some_and(|id| id.get_pattern().confirmation.is_some());
    let is_library_overridden = signs.contains(UnreadFieldTtls)
        || signs.contains(UnreadObservations)
        || is_generic && signs.contains(InUse);
    let has_persistent_keys = evidence.totals.persistent_count > 0;
    let (advice, reason) = match find_description(&signs, &[LibraryKeep, Persisted]) {
        Some(reason) => (Advice::Keep, reason),
        None if template.is_none() => {
            (Advice::Unknown, "these match no shape, so no rule; narrow with MATCH".into())
        }
        None if !has_persistent_keys => (Advice::Unknown, "all of its keys expire".into()),
        None => match find_description(&signs, &[LibraryLeak]) {
            Some(reason) if !is_library_overridden => (Advice::Leak, reason),
            _ if is_leak(&signs) => (Advice::Leak, describe_signs(&signs, evidence)),
            _ => (Advice::Unknown, describe_signs(&signs, evidence)),
        },
    };
    let has_question = advice == Advice::Unknown && has_persistent_keys;
    let question = has_question.then(|| select_question(&signs));
    let signs = signs.0.into_iter().map(|(sign, _)| sign).collect();
    Recommendation { advice, signs, reason, question, library, pattern: "*".into(), rule: None }
}

fn add_library_sign(signs: &mut Signs, evidence: &ShapeEvidence, id: LibraryPatternId) {
    let pattern = id.get_pattern();
    let keep_id = if pattern.is_kept() { Some(id) } else { find_keep_override(evidence, id) };
    let is_evictable = evidence.options.server.has_volatile_policy() == Some(true);
    if keep_id.is_some() || pattern.retention != RetentionPolicy::Expiring {
        // These signs are heuristics, and the library's known behavior replaces them.
        let heuristic_signs = [
            DisposableName,
            ShortLivedName,
            PermanentName,
            Index,
            MixedNames,
            FewTtls,
            FewPersistent,
        ];
        signs.0.retain(|(sign, _)| !heuristic_signs.contains(sign));
    }
    match (keep_id, pattern.retention) {
        (Some(keep_id), _) => signs.add_sign(LibraryKeep, keep_id.get_pattern().reason),
        (_, RetentionPolicy::Index { .. }) if is_evictable => {
            let eviction_note =
                "but under a volatile-* policy a TTL would let them be evicted first";
            signs.add_sign(LibraryKeep, format!("{}, {eviction_note}", pattern.reason));
        }
        (_, RetentionPolicy::Expiring) if signs.contains(DisposableName) => {}
        (_, RetentionPolicy::Expiring) => {
            signs.0.retain(|(sign, _)| *sign != ShortLivedName);
            signs.add_sign(ShortLivedName, pattern.reason);
        }
        _ => signs.add_sign(LibraryLeak, pattern.reason),
    }
}

fn is_leak(signs: &Signs) -> bool {
    let has_any_sign = |group: &&[Sign]| group.iter().any(|&sign| signs.contains(sign));
    !signs.0.iter().any(|(sign, _)| sign.is_against_leak())
        && LEAK_COMBINATIONS.iter().any(|groups| groups.iter().all(has_any_sign))
}

fn find_description(signs: &Signs, expected_signs: &[Sign]) -> Option<String> {
    let entry = signs.0.iter().find(|(sign, _)| expected_signs.contains(sign));
    entry.map(|(_, description)| description.clone())
}

/// Lists the signs for a leak, and then the first sign against.
fn describe_signs(signs: &Signs, evidence: &ShapeEvidence) -> String {
    let (signs_for, signs_against) =
        signs.0.split_at(signs.0.partition_point(|(sign, _)| !sign.is_against_leak()));
    let no_ttl_clause = (evidence.totals.ttl_count == 0).then_some("no key has a TTL");
    let descriptions = signs_for.iter().map(|(_, description)| description.as_str());
    let clauses = no_ttl_clause.into_iter().chain(descriptions).collect::<Vec<_>>().join("; ");
    let is_relevant = |(sign, _): &&(Sign, String)| *sign != FewPersistent || !signs_for.is_empty();
    match signs_against.iter().find(is_relevant) {
        None if clauses.is_empty() => "some of its keys have field TTLs".into(),
        None => clauses,
        Some((_, description)) if clauses.is_empty() => description.clone(),
        Some((_, description)) if signs_for.is_empty() => format!("{clauses}; {description}"),
        Some((_, description)) => format!("{clauses}; but {description}"),
    }
}

fn select_question(signs: &Signs) -> &'static str {
    let questions = [
        (UnreadFieldTtls, "do the fields of these hashes expire?"),
        (Index, "what removes the members of these sets?"),
        (MostlyTtl, "are the keys without a TTL permanent on purpose?"),
        (SomeTtl, "are the keys without a TTL permanent on purpose?"),
        (PastWindow, "how long is the data of a past date needed?"),
        (LongIdle, "are the idle keys still needed?"),
    ];
    let entry = questions.into_iter().find(|&(sign, _)| signs.contains(sign));
    entry.map_or("may these keys expire, and after how long?", |(_, question)| question)
}
