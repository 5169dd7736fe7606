//! An edit of a policy.

use std::collections::HashSet;

use super::Policy;
use super::rule::Rule;

pub enum Edit {
    /// Replaces all rules.
    Load(Vec<Rule>),
    /// Adds these rules. Each replaces any rule with the same pattern and `db`.
    Set(Vec<Rule>),
    /// Removes the rules that have the same pattern and `db` as these.
    Del(Vec<Rule>),
}

impl Edit {
    pub fn get_added_rules(&self) -> &[Rule] {
        match self {
            Self::Load(rules) | Self::Set(rules) => rules,
            Self::Del(_) => &[],
        }
    }

    /// Returns a line for each rule that the edit would add, change or remove.
    pub fn describe_changes(&self, policy: &Policy) -> Vec<String> {
        let find_old_rule = |rule: &Rule| policy.find_same_pattern(rule);
        let removed_rules: Vec<_> = match self {
            Self::Set(_) => Vec::new(),
            Self::Del(rules) => rules.iter().filter_map(find_old_rule).collect(),
            Self::Load(rules) => {
                let new_keys: HashSet<_> = rules.iter().map(Rule::get_index_key).collect();
                policy.rules().filter(|rule| !new_keys.contains(&rule.get_index_key())).collect()
            }
        };
        let updates = self.get_added_rules().iter().filter_map(|rule| match find_old_rule(rule) {
            None => Some(format!("rule '{rule}' added")),
            Some(old_rule) if old_rule.settings == rule.settings => None,
            Some(old_rule) => Some(format!("rule '{old_rule}' changed to '{rule}'")),
        });
        removed_rules.iter().map(|rule| format!("rule '{rule}' removed")).chain(updates).collect()
    }

    pub fn apply_to(self, policy: &mut Policy) {
        match self {
            Self::Load(rules) => policy.replace_rules(rules),
            Self::Set(rules) => policy.set_rules(rules),
            Self::Del(rules) => {
                rules.iter().for_each(|rule| policy.remove_rule(&rule.glob, rule.settings.db))
            }
        }
    }
}
