//! Builds a shape's rule from its verified patterns, or explains why it has none.

use std::iter::zip;

use super::patterns::is_distinctive;
use super::verifier::{Candidate, RuleVerifier, ShapeCandidates};
use crate::audit::classify::{Recommendation, ShapeEvidence};
use crate::audit::format::{format_duration, truncate_middle};
use crate::audit::libraries::RetentionPolicy::{Disposable, Index};
use crate::audit::library_index::LibraryPatternId;
use crate::audit::{cluster::KeyPartition, evidence::Sign, report::Advice, thresholds::*};
use crate::policy::rule::{Mode, Rule, Settings};
use crate::policy::{Policy, text};
use crate::types::{KeyType, KeyTypeSet, Millis};

pub struct RuleProposer<'a> {
    pub evidence: &'a ShapeEvidence<'a>,
    pub verifier: &'a RuleVerifier,
    pub policy: &'a Policy,
    /// Each rule specifies `db`, even without a conflict in another database.
    pub requires_db: bool,
}

impl RuleProposer<'_> {
    /// Sets `pattern`, and either sets `rule` or appends to `reason` the reason that there is none.
    pub fn propose_rule(&self, recommendation: &mut Recommendation) {
        let Some(index) = self.evidence.shape_id.index else { return };
        let shape = &self.verifier.shapes[index];
        let (settings, ttl_conflict) = self.build_settings(recommendation);
        let library_name = self.find_library_name(recommendation);
        let candidates = shape.iter_covering_candidates().filter(|candidate| {
            library_name.as_ref().is_none_or(|name| !candidate.rule.glob.matches(name))
        });
        let valid_candidates: Vec<_> =
            candidates.filter(|candidate| candidate.conflicting_key.is_none()).collect();
        let proposal =
            valid_candidates.iter().find_map(|candidate| self.build_rule(candidate, settings));
        let default_rule = &valid_candidates.first().copied().unwrap_or(&shape.candidates[0]).rule;
        recommendation.pattern =
            proposal.as_ref().map_or(default_rule, |(rule, _)| rule).format_pattern();
        let conflict = match &proposal {
            _ if recommendation.advice == Advice::Keep => return,
            _ if shape.has_unsplit_subshape => {
                Some("it includes keys of another shape; audit them separately with MATCH".into())
            }
            _ if !is_distinctive(&self.evidence.catalog.shapes()[index].template) => {
                Some("its names have no word in common".into())
            }
            _ if recommendation.signs.contains(&Sign::Index) => {
                Some("an index must outlive its entries".into())
            }
            _ if ttl_conflict.is_some() => ttl_conflict,
            Some((rule, _)) => self.find_policy_conflict(rule),
            None => self.find_type_conflict(|_| true).or(Some(self.describe_key_conflict(shape))),
        };
        let reason = &mut recommendation.reason;
        if let Some(conflict) = conflict {
            *reason += &format!("; no rule, as {conflict}");
        } else if let Some((rule, missed_count)) = proposal {
            if missed_count > 0 {
                *reason += "; the rule misses a few of them, to exclude other keys";
            }
            if let Some(active_rule) = self.find_overridden_rule(&rule).map(quote_rule) {
                *reason += &format!("; for keys that match both, this overrides {active_rule}");
            }
            recommendation.rule = Some(rule.to_string());
        }
    }

    /// Returns a name with a word in place of a leak's id, if its library needs keys with such names.
    /// They may not exist yet, as Horizon's metrics do not until a job has run.
    fn find_library_name(&self, recommendation: &Recommendation) -> Option<Vec<u8>> {
        let id = recommendation.library.filter(|_| recommendation.advice == Advice::Leak)?;
        let template = self.evidence.get_template()?;
        let name = [template.get_prefix(), b"word", template.get_suffix()].concat();
        let other_id =
            LibraryPatternId::from_key(&name, self.evidence.shape_id.partition.key_type)?;
        let is_needed =
            other_id.get_pattern().is_kept() && id.iter_siblings().any(|id| id == other_id);
        is_needed.then_some(name)
    }

    /// Also returns a conflict for an index that may expire or be evicted before its entries.
    fn build_settings(&self, recommendation: &Recommendation) -> (Settings, Option<String>) {
        let ShapeEvidence { shape_id, totals, catalog, related_keys, options, .. } = self.evidence;
        let KeyPartition { db, key_type, .. } = shape_id.partition;
        let (mut renew, mut conflict) =
            (key_type != KeyType::String && totals.ttl_count == 0, None);
        let retention = recommendation.library.map(|id| id.get_pattern().retention);
        let min_ttl = match retention.zip(catalog.get_template(*shape_id)) {
            Some((Disposable(ttl), _)) => Some(ttl),
            Some((Index { min_ttl, marker }, template)) => {
                let key_prefix = extract_key_prefix(template.get_prefix(), marker);
                let entry_ttl = related_keys.find_max_ttl(db, key_prefix);
                let is_ambiguous = key_prefix.is_empty() || !related_keys.has_all_prefixes();
                conflict = (is_ambiguous && entry_ttl > Some(min_ttl)).then(|| {
                    let ttl = format_duration(entry_ttl);
                    format!("its name does not identify its entries, and a key has a TTL of {ttl}")
                });
                if options.server.has_volatile_policy().is_none() {
                    conflict = Some(
                        "maxmemory-policy is unknown, and a TTL may let them be evicted".into(),
                    );
                }
                renew = true;
                entry_ttl.max(Some(min_ttl))
            }
            _ if renew => Some(DEFAULT_RENEW_TTL_MS),
            _ => (recommendation.advice == Advice::Leak && totals.ttl_count == 0)
                .then_some(DEFAULT_LEAK_TTL_MS),
        };
        let ttl = min_ttl.max(totals.max_ttl).and_then(round_up_ttl);
        let kinds = if key_type == KeyType::Other {
            KeyTypeSet::ANY
        } else {
            KeyTypeSet::NONE.with_type(key_type)
        };
        let (renew, db) = (renew && ttl.is_some(), Some(db));
        (Settings { ttl, types: kinds, renew, db, ..Settings::new(Mode::Audit) }, conflict)
    }

    /// Returns the rule and its missed key count, if the rule's text parses back to the same rule.
    fn build_rule(&self, candidate: &Candidate, settings: Settings) -> Option<(Rule, u64)> {
        let db = settings.db.filter(|_| candidate.needs_db || self.requires_db);
        let rule = Rule::new(&candidate.rule.pattern, Settings { db, ..settings });
        let [parsed_rule] = &*text::parse_policy(rule.to_string().as_bytes()).ok()? else {
            return None;
        };
        let is_equal = parsed_rule.glob == rule.glob && parsed_rule.settings == rule.settings;
        is_equal.then_some((rule, candidate.missed_count))
    }

    fn describe_key_conflict(&self, shape: &ShapeCandidates) -> String {
        let last_candidate = shape.candidates.iter().rfind(|candidate| candidate.missed_count == 0);
        let Some(Candidate { conflicting_key: Some(name), .. }) = last_candidate else {
            return "no pattern matches its names".into();
        };
        let KeyPartition { db, key_type, .. } = self.evidence.shape_id.partition;
        let name =
            self.evidence.catalog.mask_name(name, KeyPartition::from_key(name, db, key_type));
        let name = truncate_middle(&name, MAX_QUOTED_NAME_WIDTH);
        format!("any pattern would also match '{name}'; exempt that, and audit again")
    }

    /// Returns the reason if an active rule prevents adding `proposed_rule`.
    fn find_policy_conflict(&self, proposed_rule: &Rule) -> Option<String> {
        let mut subsets = self.evidence.stats.stats_by_rule.values();
        if subsets.all(|subset| subset.rule.as_deref().is_some_and(is_exempt)) {
            return Some("they are exempt".into());
        }
        let replaced_rule =
            self.policy.find_rule_by_pattern(&proposed_rule.glob, proposed_rule.settings.db);
        let Some(rule) = replaced_rule.filter(|rule| rule.settings.mode != Mode::Audit) else {
            let is_replaced =
                |rule: &Rule| replaced_rule.is_some_and(|other_rule| other_rule.id() == rule.id());
            return self.find_type_conflict(|rule| {
                !is_replaced(rule) && !proposed_rule.may_override(rule)
            });
        };
        self.check_rule_type(rule).or(Some(format!("it would replace {}", quote_rule(rule))))
    }

    /// Applies `check_rule_type` to the rules that decide keys of the shape and pass `filter`.
    fn find_type_conflict(&self, filter: impl Fn(&Rule) -> bool) -> Option<String> {
        let subsets = self.evidence.stats.stats_by_rule.values();
        let mut rules: Vec<_> = subsets.filter_map(|subset| subset.rule.as_deref()).collect();
        rules.sort_by_key(|rule| (&rule.pattern, rule.settings.db));
        rules.into_iter().filter(|rule| filter(rule)).find_map(|rule| self.check_rule_type(rule))
    }

    /// Returns a conflict if `rule` is not an exemption and does not cover the shape's type.
    fn check_rule_type(&self, rule: &Rule) -> Option<String> {
        let (name, key_type) = (quote_rule(rule), self.evidence.shape_id.partition.key_type);
        (!is_exempt(rule) && !rule.settings.types.contains(key_type)).then(|| {
            format!("{name} decides these keys, and its type excludes {}", key_type.name())
        })
    }

    /// Returns an enforcing rule over which `proposed_rule` takes precedence for keys that match
    /// both.
    fn find_overridden_rule(&self, proposed_rule: &Rule) -> Option<&Rule> {
        let suffix = proposed_rule.glob.get_reversed_suffix();
        self.policy.rules().map(|rule| &**rule).find(|rule| {
            rule.settings.mode.is_enforcing()
                && proposed_rule.settings.db.is_none_or(|db| rule.applies_in_db(db))
                && proposed_rule.glob.as_exact_key().is_none_or(|name| rule.glob.matches(name))
                && proposed_rule.may_override(rule)
                && zip(&suffix, &rule.glob.get_reversed_suffix())
                    .all(|(left_byte, right_byte)| left_byte == right_byte)
        })
    }
}

fn is_exempt(rule: &Rule) -> bool {
    rule.settings.mode == Mode::Exempt
}

/// Returns the part of an index's `prefix` before `marker`, and before any control byte.
fn extract_key_prefix<'a>(prefix: &'a [u8], marker: &str) -> &'a [u8] {
    let len = memchr::memmem::find(prefix, marker.as_bytes()).unwrap_or(prefix.len());
    prefix[..len].split(u8::is_ascii_control).next().unwrap_or_default()
}

fn quote_rule(rule: &Rule) -> String {
    let pattern = truncate_middle(&rule.format_pattern(), MAX_QUOTED_NAME_WIDTH);
    format!("'{pattern} {}'", rule.settings.mode.name())
}

/// Returns `None` if `ttl` exceeds the maximum that a rule can specify.
fn round_up_ttl(ttl: Millis) -> Option<Millis> {
    let ttls =
        ROUND_TTLS.iter().flat_map(|(unit, counts)| counts.iter().map(move |count| count * unit));
    ttls.filter(|&round_ttl| round_ttl >= ttl).min()
}
