//! Rules, and the decisions based on them. This module uses no server and no clock.

pub mod counters;
pub mod duration;
pub mod edit;
pub mod error;
pub mod file;
pub mod glob;
mod glob_trie;
mod index;
pub mod observation;
pub mod rule;
pub mod text;
pub(crate) mod trie;
pub mod violation;

use std::rc::Rc;

use crate::syntax::expiry::ExpiryTime;
use crate::types::{Db, KeyTypeSet, Millis};
use error::PolicyError;
use glob::Glob;
use index::Index;
use rule::{MAX_RULES, Mode, Rule, RuleId};

/// Represents every database that no rule specifies.
const OTHER_DB: Db = -1;

/// A set of rules, each identified by its pattern and its `db`.
#[derive(Clone, Default)]
pub struct Policy {
    /// In the order they were added.
    rules: Vec<Rc<Rule>>,
    index: Index,
    summary: PolicySummary,
    /// The highest id assigned so far.
    last_rule_id: RuleId,
}

/// Aggregates of all rules, which let most commands skip the rule lookup.
#[derive(Clone, Copy, Default)]
pub struct PolicySummary {
    /// The types that any rule covers. Empty if every rule is `exempt`.
    pub types: KeyTypeSet,
    pub min_max_ttl: Option<Millis>,
    /// The longest `ttl` that any rule renews to.
    pub max_renewal_ttl: Option<Millis>,
    /// The types that every rule covers.
    pub common_types: KeyTypeSet,
    /// The types that rules with `renew` cover.
    pub renewed_types: KeyTypeSet,
    pub has_reject_rule: bool,
    pub has_sweep_rule: bool,
    has_db_rule: bool,
    digest: u64,
}

impl PolicySummary {
    #[inline]
    pub fn covers_keys(&self) -> bool {
        self.types != KeyTypeSet::NONE
    }

    #[inline]
    pub fn has_renew_rule(&self) -> bool {
        self.renewed_types != KeyTypeSet::NONE
    }

    /// Whether `time` satisfies every rule, so that the key's rule need not be looked up.
    #[inline(always)]
    pub fn accepts_expiry(&self, time: ExpiryTime, now: impl Fn() -> Millis) -> bool {
        self.max_renewal_ttl.or(self.min_max_ttl).is_none() || {
            let ttl = time.get_ttl(now);
            self.max_renewal_ttl.is_none_or(|min_ttl| ttl >= min_ttl)
                && self.min_max_ttl.is_none_or(|max_ttl| ttl <= max_ttl)
        }
    }
}

impl Policy {
    /// `rules` must differ in pattern or `db`, as those of [`text::parse_policy`] do.
    pub fn from_rules(rules: Vec<Rule>) -> Self {
        let mut policy = Self::default();
        policy.replace_rules(rules);
        policy
    }

    pub fn from_text(text: &[u8]) -> Result<Self, PolicyError> {
        text::parse_policy(text).map(Self::from_rules)
    }

    pub fn rules(&self) -> impl ExactSizeIterator<Item = &Rc<Rule>> {
        self.rules.iter()
    }

    #[inline]
    pub fn summary(&self) -> &PolicySummary {
        &self.summary
    }

    /// The rule with the highest precedence among those that match `key`.
    #[inline]
    pub fn find_rule(&self, db: Db, key: &[u8]) -> Option<&Rc<Rule>> {
        self.index.may_match(key).then(|| self.select_rule(db, key))?
    }

    #[inline(never)]
    fn select_rule(&self, db: Db, key: &[u8]) -> Option<&Rc<Rule>> {
        let (mut best_rule, mut exempt_rule) = (None, None);
        // Only a rule whose prefix is this long overrides every matching `exempt` rule.
        let mut min_prefix_len = 0;
        self.visit_matches(db, key, |rule| {
            if rule.settings.mode != Mode::Exempt {
                return keep_higher_precedence(&mut best_rule, rule);
            }
            keep_higher_precedence(&mut exempt_rule, rule);
            min_prefix_len =
                min_prefix_len.max(if rule.is_prefix { rule.prefix_len } else { usize::MAX });
        });
        let Some(exempt_rule) = exempt_rule else { return best_rule };
        if best_rule.is_some_and(|rule| rule.prefix_len < min_prefix_len) {
            best_rule = None;
            self.visit_matches(db, key, |rule| {
                if rule.settings.mode != Mode::Exempt && rule.prefix_len >= min_prefix_len {
                    keep_higher_precedence(&mut best_rule, rule);
                }
            });
        }
        let get_rank = |rule: &Rule| (rule.literal_len, rule.settings.db.is_some());
        best_rule
            .filter(|best_rule| get_rank(best_rule) >= get_rank(exempt_rule))
            .or(Some(exempt_rule))
    }

    /// In its database, a rule with `db` replaces the rule with the same pattern and no `db`.
    #[inline]
    fn visit_matches<'a>(&'a self, db: Db, key: &[u8], mut visitor: impl FnMut(&'a Rc<Rule>)) {
        let is_replaced = |rule: &Rule| {
            rule.settings.mode == Mode::Exempt
                && rule.settings.db.is_none()
                && self.summary.has_db_rule
                && self.find_rule_by_pattern(&rule.glob, Some(db)).is_some()
        };
        self.index.visit_matches(key, |rule| {
            if rule.applies_in_db(db) && !is_replaced(rule) {
                visitor(rule)
            }
        });
    }

    /// The rule for `key`, unless that is an `exempt` rule.
    pub fn find_non_exempt_rule(&self, db: Db, key: &[u8]) -> Option<&Rc<Rule>> {
        self.find_rule(db, key).filter(|rule| rule.settings.mode != Mode::Exempt)
    }

    /// The rule for `key`, if it has `sweep`.
    pub fn find_sweep_rule(&self, db: Db, key: &[u8]) -> Option<&Rc<Rule>> {
        self.find_non_exempt_rule(db, key).filter(|rule| rule.settings.sweep)
    }

    /// Like `find_non_exempt_rule`. If `db` is `None`, yields the rule of each database that may
    /// differ.
    pub fn find_non_exempt_rules(
        &self,
        db: Option<Db>,
        key: &[u8],
    ) -> impl Iterator<Item = &Rc<Rule>> {
        let mut dbs = Vec::new();
        if db.is_none() && self.summary.has_db_rule {
            self.index.visit_matches(key, |rule| dbs.extend(rule.settings.db));
        }
        let dbs = std::iter::once(db.unwrap_or(OTHER_DB)).chain(dbs);
        dbs.filter_map(move |db| self.find_non_exempt_rule(db, key))
    }

    /// Whether a rule renews `key` in any database.
    pub fn may_renew_key(&self, key: &[u8]) -> bool {
        self.find_non_exempt_rules(None, key).any(|rule| rule.settings.is_renewing())
    }

    pub fn check_rule_limit(&self, rules: &[Rule]) -> Result<(), PolicyError> {
        let is_new = |rule: &&Rule| self.find_same_pattern(rule).is_none();
        let rule_count = self.rules.len() + rules.iter().filter(is_new).count();
        if rule_count > MAX_RULES { Err(PolicyError::TooManyRules) } else { Ok(()) }
    }

    /// Adds `rules`. Each replaces any rule with the same pattern and `db`.
    pub fn set_rules(&mut self, rules: Vec<Rule>) {
        for rule in rules {
            let old_rule = self.index.remove_rule(&rule.glob, rule.settings.db);
            let rule = self.index_rule(rule, old_rule.as_ref());
            match old_rule
                .and_then(|_| self.rules.iter().position(|other_rule| other_rule.id == rule.id))
            {
                Some(position) => self.rules[position] = rule,
                None => self.rules.push(rule),
            }
        }
        self.update_summary();
    }

    /// Replaces all rules with the output of [`text::parse_policy`]. A rule with an unchanged
    /// pattern and `db` keeps its counters.
    pub fn replace_rules(&mut self, rules: Vec<Rule>) {
        let old_policy = std::mem::take(self);
        self.last_rule_id = old_policy.last_rule_id;
        for rule in rules {
            let replaced_rule = old_policy.find_same_pattern(&rule);
            let rule = self.index_rule(rule, replaced_rule);
            self.rules.push(rule);
        }
        self.update_summary();
    }

    pub fn remove_rule(&mut self, glob: &Glob, db: Option<Db>) {
        if let Some(old_rule) = self.index.remove_rule(glob, db) {
            self.rules.retain(|rule| rule.id != old_rule.id);
            self.update_summary();
        }
    }

    pub fn render_text(&self) -> Vec<u8> {
        text::render_policy(self.rules.iter().map(Rc::as_ref))
    }

    /// Whether it has or has ever had a rule.
    pub fn has_had_rules(&self) -> bool {
        self.last_rule_id != RuleId::default()
    }

    /// Equal for equal rules, in any order and spelling.
    pub fn digest(&self) -> u64 {
        self.summary.digest
    }

    pub fn find_rule_by_pattern(&self, glob: &Glob, db: Option<Db>) -> Option<&Rc<Rule>> {
        self.index.find_rule(glob, db)
    }

    /// The rule with the same pattern and `db` as `rule`.
    pub fn find_same_pattern(&self, rule: &Rule) -> Option<&Rc<Rule>> {
        self.index.find_rule(&rule.glob, rule.settings.db)
    }

    /// Inserts `rule` into the index, with the id and counters of `replaced_rule`.
    fn index_rule(&mut self, mut rule: Rule, replaced_rule: Option<&Rc<Rule>>) -> Rc<Rule> {
        if let Some(replaced_rule) = replaced_rule {
            rule.id = replaced_rule.id;
            rule.counters = replaced_rule.counters.clone();
        } else {
            self.last_rule_id.0 += 1;
            rule.id = self.last_rule_id;
        }
        let rule = Rc::new(rule);
        self.index.insert_rule(rule.clone());
        rule
    }

    fn update_summary(&mut self) {
        let mut summary = PolicySummary { common_types: KeyTypeSet::ANY, ..Default::default() };
        for settings in self.rules.iter().map(|rule| &rule.settings) {
            summary.types = summary.types.union(settings.types);
            summary.min_max_ttl = summary.min_max_ttl.into_iter().chain(settings.max).min();
            if settings.mode != Mode::Exempt {
                summary.common_types = summary.common_types.intersection(settings.types);
            }
            if settings.renew {
                summary.renewed_types = summary.renewed_types.union(settings.types);
                summary.max_renewal_ttl = summary.max_renewal_ttl.max(settings.ttl);
            }
            summary.has_reject_rule |= settings.mode == Mode::Reject;
            summary.has_sweep_rule |= settings.sweep;
            summary.has_db_rule |= settings.db.is_some();
        }
        summary.digest = compute_digest(self.rules.iter().map(Rc::as_ref));
        self.summary = summary;
    }
}

/// The [`Policy::digest`] that these rules would have.
pub fn compute_digest<'a>(rules: impl Iterator<Item = &'a Rule>) -> u64 {
    rules.map(|rule| rule.digest).fold(0, u64::wrapping_add)
}

fn keep_higher_precedence<'a>(best_rule: &mut Option<&'a Rc<Rule>>, rule: &'a Rc<Rule>) {
    if best_rule.is_none_or(|best_rule| rule.get_precedence() > best_rule.get_precedence()) {
        *best_rule = Some(rule);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_policy(text: &str) -> Policy {
        Policy::from_text(text.as_bytes()).unwrap()
    }

    fn find_matching_pattern(rules: &str, key: &str) -> String {
        let find_pattern =
            |text| Some(create_policy(text).find_rule(0, key.as_bytes())?.format_pattern());
        let reversed_rules = rules.rsplit(';').collect::<Vec<_>>().join(";");
        assert_eq!(find_pattern(rules), find_pattern(&reversed_rules), "order must not matter");
        find_pattern(rules).unwrap_or_default()
    }

    #[test]
    fn the_rule_with_the_highest_precedence_applies() {
        for (rules, key, expected) in [
            ("a:* audit; a:b:* audit; * audit", "a:b:c", "a:b:*"),
            ("a:* audit; *:tail audit", "a:tail", "*:tail"),
            ("a:* audit; a:1 exempt", "a:1", "a:1"),
            ("*_L exempt; long:prefix:* repair ttl 1", "long:prefix:_L", "*_L"),
            ("a:* exempt; a:b:* repair ttl 1", "a:b:c", "a:b:*"),
            ("a:* exempt; a:*:tmp repair ttl 1", "a:b:tmp", "a:*:tmp"),
            ("a:* exempt; *:long-tail repair ttl 1", "a:long-tail", "a:*"),
            ("a:* exempt; *:long-tail audit; a:l* audit", "a:long-tail", "a:l*"),
            ("a:* exempt; a:b:* audit; a:b:c:* exempt", "a:b:c:d", "a:b:c:*"),
            ("a* repair ttl 9; *z audit", "az", "*z"),
            ("a* repair ttl 9; *z reject ttl 1", "az", "a*"),
            ("a* repair ttl 1; *z reject ttl 1", "az", "*z"),
            ("a* audit; b audit", "bb", ""),
        ] {
            assert_eq!(find_matching_pattern(rules, key), expected, "{rules} on {key}");
        }
    }

    #[test]
    fn a_rule_with_db_applies_only_there_and_wins_a_tie() {
        for (rules, expected) in [
            ("a* repair ttl 1 db 3", [None, Some(Mode::Repair)]),
            ("a* repair ttl 1; a* exempt db 3", [Some(Mode::Repair), Some(Mode::Exempt)]),
            ("a* exempt; a* repair ttl 1 db 3", [Some(Mode::Exempt), Some(Mode::Repair)]),
            ("*z exempt; *z repair ttl 1 db 3", [Some(Mode::Exempt), Some(Mode::Repair)]),
            ("*z exempt; a* repair ttl 1 db 3", [Some(Mode::Exempt), Some(Mode::Exempt)]),
            ("*z audit; a* repair ttl 1 db 3", [Some(Mode::Audit), Some(Mode::Repair)]),
            ("az* audit; a* repair ttl 1 db 3", [Some(Mode::Audit), Some(Mode::Audit)]),
        ] {
            let policy = create_policy(rules);
            let modes = [0, 3].map(|db| policy.find_rule(db, b"az").map(|rule| rule.settings.mode));
            assert_eq!(modes, expected, "{rules}");
            let modes_in_any_db: Vec<_> =
                policy.find_non_exempt_rules(None, b"az").map(|rule| rule.settings.mode).collect();
            let non_exempt_modes =
                expected.into_iter().flatten().filter(|&mode| mode != Mode::Exempt);
            assert!(non_exempt_modes.eq(modes_in_any_db), "{rules}");
        }
    }

    #[test]
    fn an_edit_keeps_the_rule_id_and_a_removed_id_is_not_reused() {
        let parse_rules = |rules: &str| text::parse_policy(rules.as_bytes()).unwrap();
        let get_ids = |policy: &Policy| policy.rules().map(|rule| rule.id().0).collect::<Vec<_>>();
        let mut policy = create_policy("a* audit; a* audit db 1; b* audit");
        assert_eq!(get_ids(&policy), [1, 2, 3]);
        policy.set_rules(parse_rules("a* repair ttl 1; c* audit"));
        assert_eq!(get_ids(&policy), [1, 2, 3, 4]);
        policy.replace_rules(parse_rules("d* audit; a* exempt db 1"));
        assert_eq!(get_ids(&policy), [5, 2]);
        policy.remove_rule(&Glob::new(b"d*"), None);
        policy.set_rules(parse_rules("d* audit; b* audit"));
        assert_eq!(get_ids(&policy), [2, 6, 7]);
    }

    #[test]
    fn the_digest_ignores_order_and_spelling() {
        let get_digest = |text| create_policy(text).digest();
        let digest = get_digest("a* repair ttl 60; b* exempt");
        assert_eq!(digest, get_digest(r"b* EXEMPT \x61* repair ttl 1m"));
        assert_ne!(digest, get_digest("a* repair ttl 61; b* exempt"));
        assert_ne!(get_digest("a* audit; b* exempt"), get_digest("b* audit; a* exempt"));
    }
}
