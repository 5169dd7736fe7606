//! Checks each shape's candidate patterns against the scanned keys.
//!
//! A conflict is never cleared, and a pattern is checked against every key of the last pass that it
//! could match. So a key that changes between passes can remove a rule, but never makes one unsafe.

use std::rc::Rc;

use super::patterns::{Pattern, generate_patterns};
use crate::audit::cluster::{KeyPartition, ShapeEntry};
use crate::audit::{collect::truncate_retained_name, thresholds::*};
use crate::policy::rule::{Mode, Rule, Settings};
use crate::types::KeyType;

#[derive(Default)]
pub struct RuleVerifier {
    /// Indexed as the catalog's shapes are.
    pub(super) shapes: Vec<ShapeCandidates>,
    pattern_bytes: usize,
}

pub(super) struct ShapeCandidates {
    /// From the simplest to the strictest.
    pub candidates: Vec<Candidate>,
    /// The shape includes a subshape that could not be split off, so no rule is safe.
    pub has_unsplit_subshape: bool,
    partition: KeyPartition,
    own_key_count: u64,
    checked_key_count: u64,
}

pub(super) struct Candidate {
    /// An `audit` rule with `db`, which has the highest precedence that the proposal can have.
    pub rule: Rule,
    /// The shape's own keys that it does not match.
    pub missed_count: u64,
    /// The first key, in byte order, of another shape that it would cover or take from its rule.
    pub conflicting_key: Option<Box<[u8]>>,
    /// It has such a conflict in another database.
    pub needs_db: bool,
    matches_typical_names: bool,
}

pub struct ObservedKey<'a> {
    pub name: &'a [u8],
    pub partition: KeyPartition,
    pub shape_index: Option<usize>,
    /// The whole name matches its shape's template, with typical ids.
    pub is_typical: bool,
    /// The active rule that decides the key.
    pub rule: Option<&'a Rc<Rule>>,
}

impl RuleVerifier {
    pub fn is_full(&self) -> bool {
        self.pattern_bytes >= MAX_TOTAL_PATTERN_BYTES
    }

    pub fn add_shape(&mut self, &ShapeEntry { partition, ref template, .. }: &ShapeEntry) {
        let settings = Settings { db: Some(partition.db), ..Settings::new(Mode::Audit) };
        let create_candidate = |Pattern { text, matches_typical_names }| {
            self.pattern_bytes += text.len();
            let rule = Rule::new(text.as_bytes(), settings);
            Candidate {
                rule,
                missed_count: 0,
                conflicting_key: None,
                needs_db: false,
                matches_typical_names,
            }
        };
        let candidates = generate_patterns(template).into_iter().map(create_candidate).collect();
        self.shapes.push(ShapeCandidates {
            candidates,
            partition,
            has_unsplit_subshape: false,
            own_key_count: 0,
            checked_key_count: 0,
        });
    }

    /// A split resets the parent's coverage counts, since they include the subshape's keys.
    pub fn record_subshape(&mut self, parent_index: usize, is_split: bool) {
        let parent = &mut self.shapes[parent_index];
        parent.has_unsplit_subshape |= !is_split;
        if is_split {
            (parent.own_key_count, parent.checked_key_count) = (0, 0);
            parent.candidates.iter_mut().for_each(|candidate| candidate.missed_count = 0);
        }
    }

    /// `candidate_shapes` must include each shape that has a pattern which matches the key.
    pub fn check_key(&mut self, key: &ObservedKey, candidate_shapes: &[usize]) {
        if let Some(index) = key.shape_index {
            self.shapes[index].check_coverage(key);
        }
        // An exempt key differs from the rest of its own shape, so it can conflict there too.
        let is_exempt = key.rule.is_some_and(|rule| rule.settings.mode == Mode::Exempt);
        for &index in candidate_shapes {
            if is_exempt || key.shape_index != Some(index) {
                self.shapes[index].check_conflicts(key);
            }
        }
    }
}

impl ShapeCandidates {
    fn check_coverage(&mut self, key: &ObservedKey) {
        self.own_key_count += 1;
        if self.own_key_count <= MAX_FULLY_CHECKED_KEYS
            || self.own_key_count.is_multiple_of(KEY_CHECK_INTERVAL)
        {
            self.checked_key_count += 1;
            for Candidate { rule, missed_count, matches_typical_names, .. } in &mut self.candidates
            {
                if key.is_typical && *matches_typical_names {
                    debug_assert!(rule.glob.matches(key.name), "{rule} misses a typical name");
                } else {
                    *missed_count += u64::from(!rule.glob.matches(key.name));
                }
            }
        }
    }

    fn check_conflicts(&mut self, key: &ObservedKey) {
        // A rule for a module's type specifies `type any`.
        let covers_type =
            [key.partition.key_type, KeyType::Other].contains(&self.partition.key_type);
        if !covers_type && key.rule.is_none() || !self.candidates[0].rule.glob.matches(key.name) {
            return;
        }
        let is_same_db = key.partition.db == self.partition.db;
        for Candidate { rule, conflicting_key, needs_db, .. } in &mut self.candidates {
            let has_conflict =
                || rule.glob.matches(key.name) && affects_key(rule, key, covers_type);
            if !is_same_db {
                *needs_db = *needs_db || has_conflict();
            } else if conflicting_key.as_deref().is_none_or(|first_name| key.name < first_name)
                && has_conflict()
            {
                *conflicting_key = Some(truncate_retained_name(key.name).into());
            }
        }
    }

    /// Yields the candidates that match the whole shape, then those that miss few of its keys.
    pub fn iter_covering_candidates(&self) -> impl Iterator<Item = &Candidate> {
        let max_missed_count = self.checked_key_count * MAX_MISSED_PERCENT / 100;
        [0..=0, 1..=max_missed_count].into_iter().flat_map(|range| {
            self.candidates.iter().filter(move |candidate| range.contains(&candidate.missed_count))
        })
    }
}

/// Whether adding `proposed_rule` would change the handling of a `key` that its pattern matches.
fn affects_key(proposed_rule: &Rule, key: &ObservedKey, covers_type: bool) -> bool {
    let Some(active_rule) = key.rule else { return covers_type };
    let replaces_rule = active_rule.glob == proposed_rule.glob;
    if active_rule.settings.mode == Mode::Exempt {
        let has_longer_prefix =
            || proposed_rule.glob.get_prefix().len() >= active_rule.glob.get_prefix().len();
        return covers_type
            && (replaces_rule || active_rule.glob.is_prefix() && has_longer_prefix());
    }
    // One rule decides a key, so even a rule for another type can end its enforcement.
    covers_type
        || active_rule.settings.types.contains(key.partition.key_type)
            && (replaces_rule
                || active_rule.settings.mode.is_enforcing()
                    && proposed_rule.may_override(active_rule))
}
