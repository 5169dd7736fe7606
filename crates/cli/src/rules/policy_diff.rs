//! Compares two policies, ignoring the order and spelling of their rules.

use safestr_core::policy::Policy;
use safestr_core::policy::rule::{Mode, Rule};

use crate::output::format_rule;

/// Returns a `-` line for each removed rule and a `+` line for each added one, or an empty string.
/// Each line starts with a line break, so that it can follow a heading.
pub fn format_diff(old_policy: &Policy, new_policy: &Policy) -> String {
    let format_line = |sign, rule: &Rule| format!("\n  {sign} {}", format_rule(rule));
    let removed_rules =
        old_policy.rules().filter(|rule| new_policy.find_same_pattern(rule).is_none());
    let mut diff: String = removed_rules.map(|rule| format_line('-', rule)).collect();
    for rule in new_policy.rules() {
        let old_rule = old_policy.find_same_pattern(rule);
        if old_rule.is_none_or(|old_rule| old_rule.settings != rule.settings) {
            diff.extend(old_rule.map(|old_rule| format_line('-', old_rule)));
            diff += &format_line('+', rule);
        }
    }
    diff
}

/// Whether the sweep of `new_policy` may change a key that the sweep of `old_policy` would not, or
/// in another way. Two patterns count as overlapping if one's literal prefix starts the other's.
pub fn may_widen_sweep(old_policy: &Policy, new_policy: &Policy) -> bool {
    let is_rule_missing = |policy: &Policy, rule: &Rule| {
        policy.find_same_pattern(rule).is_none_or(|other_rule| other_rule.settings != rule.settings)
    };
    let overlaps_sweep = |rule: &Rule| {
        let prefix = rule.glob.get_prefix();
        let sweep_rules = new_policy.rules().filter(|other_rule| other_rule.settings.sweep);
        let mut prefixes = sweep_rules.map(|other_rule| other_rule.glob.get_prefix());
        prefixes.any(|other_prefix| {
            other_prefix.starts_with(&prefix) || prefix.starts_with(&other_prefix)
        })
    };
    let removed_rules = old_policy.rules().filter(|rule| is_rule_missing(new_policy, rule));
    let added_rules = new_policy.rules().filter(|rule| is_rule_missing(old_policy, rule));
    let added_rules = added_rules.filter(|rule| rule.settings.mode != Mode::Exempt);
    removed_rules.chain(added_rules).any(|rule| overlaps_sweep(rule))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn diff_texts(old_text: &str, new_text: &str) -> String {
        let parse_text = |text: &str| Policy::from_text(text.as_bytes()).unwrap();
        format_diff(&parse_text(old_text), &parse_text(new_text))
    }

    #[test]
    fn diff_ignores_order_and_spelling() {
        assert_eq!(
            diff_texts("a* repair ttl 60; b* exempt", r"b* EXEMPT; \x61* repair ttl 1m"),
            ""
        );
    }

    #[test]
    fn sweep_scope_widens_if_its_rules_change_or_an_overlapping_rule_is_removed() {
        let parse_text = |text: &str| Policy::from_text(text.as_bytes()).unwrap();
        let old_policy = parse_text("a* repair ttl 9 sweep; a:1 exempt; b* repair ttl 9 sweep");
        for (new_text, expected) in [
            ("a* repair ttl 9 sweep; a:1 exempt", false),
            ("a* repair ttl 9 sweep; a:1 exempt; a:2 exempt; c* audit", false),
            ("a* repair ttl 9 sweep", true),
            ("a* repair ttl 8 sweep; a:1 exempt", true),
            ("c* repair ttl 9 sweep", true),
        ] {
            assert_eq!(may_widen_sweep(&old_policy, &parse_text(new_text)), expected, "{new_text}");
        }
    }

    #[test]
    fn pattern_and_db_identify_a_rule() {
        assert_eq!(
            diff_texts("a* audit; é* audit", "a* audit db 1; é* audit ttl 1h renew"),
            "\n  - a* audit\n  + a* audit db 1\n  - é* audit\n  + é* audit ttl 1h renew"
        );
    }
}
