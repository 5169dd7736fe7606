//! Renders a report as a rules file that changes no more keys than the audited rules do.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::layout::TextLayout;
use crate::audit::format::{format_count, format_size};
use crate::audit::report::{Advice, Report, Shape};
use crate::policy::glob::Glob;
use crate::policy::rule::{Mode, Rule, Settings};
use crate::policy::text::parse_policy;
use crate::types::Db;

const INSTRUCTIONS: &str = "\
## Rules proposed by safestr audit.
##
## An audit rule changes no key, and 'safestr sweep' skips it. To expire a leak that you have reviewed:
## 1. Replace 'audit' with 'repair' in its rule, check its ttl, and append 'sweep', as in
##      sess:* audit ttl 1d  ->  sess:* repair ttl 1d sweep
##    A rule without a ttl needs one. For a rule with 'renew', give 'safestr sweep' --min-idle.
## 2. Preview: safestr sweep <this file> <url> --dry-run
## 3. Run that without --dry-run, or with the module: safestr apply <this file> <url>";

/// A rule, or the reason that there is none, for the shapes that it describes.
struct Entry<'a> {
    shapes: Vec<&'a Shape>,
    rule: Option<Rule>,
    /// Why `rule` is commented out, although its advice recommends it.
    conflict: Option<&'static str>,
}

impl Report {
    pub fn to_rules_file(&self) -> String {
        let [mut leaks, unknown_entries, mut keep_entries] =
            Advice::ALL.map(|advice| self.build_entries(advice));
        keep_entries.iter_mut().for_each(|entry| entry.exclude_leaks(&leaks));
        // A policy has one rule for each pattern and `db`. A proposal replaces only an `audit` rule.
        let mut modes: HashMap<_, _> = (self.rules.iter())
            .map(|report| (get_identity(&report.rule), Some(report.rule.settings.mode)))
            .collect();
        for entry in
            keep_entries.iter_mut().chain(&mut leaks).filter(|entry| entry.conflict.is_none())
        {
            let Some(rule) = &entry.rule else { continue };
            match modes.entry(get_identity(rule)).or_insert(Some(Mode::Audit)) {
                mode @ Some(Mode::Audit) => *mode = None,
                _ => entry.conflict = Some("another rule has this pattern"),
            }
        }

        let mut lines = vec![INSTRUCTIONS.into()];
        let audited_rules =
            self.rules.iter().filter(|report| modes[&get_identity(&report.rule)].is_some());
        let audited_rules: Vec<_> = audited_rules.map(|report| report.rule.to_string()).collect();
        if !audited_rules.is_empty() {
            lines.push(
                "\n## The rules that were audited. The proposals rely on their exemptions.".into(),
            );
            lines.extend(audited_rules);
        }
        for (heading, entries) in [
            ("leak", leaks),
            ("keep", keep_entries),
            ("unknown: uncomment a rule only if the keys' owner agrees", unknown_entries),
        ] {
            lines.extend((!entries.is_empty()).then(|| format!("\n## {heading}")));
            lines.extend(entries.iter().flat_map(Entry::format_lines));
        }
        lines.join("\n") + "\n"
    }

    /// Shapes of different types or databases can have the same pattern, and then share an entry.
    fn build_entries(&self, advice: Advice) -> Vec<Entry<'_>> {
        let mut entries: BTreeMap<_, Entry> = BTreeMap::new();
        // A proposed `audit` rule would take its keys from a rule that enforces a TTL.
        let rules = self
            .rules
            .iter()
            .filter(|report| advice == Advice::Keep || !report.rule.settings.mode.is_enforcing());
        let shapes = self
            .unruled_shapes
            .iter()
            .chain(rules.flat_map(|report| &report.shapes).map(|preview| &preview.shape));
        for shape in shapes.filter(|shape| shape.advice == advice && shape.persistent_count > 0) {
            let rule = match advice {
                Advice::Keep => build_exemption(shape, None),
                _ => shape.rule.as_deref().and_then(parse_rule),
            };
            // An owner decides about one `unknown` shape at a time.
            let is_shared = rule.is_some() && advice != Advice::Unknown;
            let db_and_type = (!is_shared).then_some((shape.db, shape.key_type));
            let key =
                (&shape.pattern, rule.as_ref().and_then(|rule| rule.settings.db), db_and_type);
            let entry = entries.entry(key).or_insert(Entry {
                shapes: Vec::new(),
                rule: None,
                conflict: None,
            });
            entry.shapes.push(shape);
            entry.rule = rule.map(|rule| merge_rules(rule, entry.rule.as_ref()));
        }
        let mut entries: Vec<_> = entries.into_values().collect();
        entries.sort_by_key(|entry| {
            Reverse(entry.shapes.iter().map(|shape| shape.bytes).sum::<u64>())
        });
        entries
    }
}

impl Entry<'_> {
    /// An exemption applies to every type and takes precedence, so it could hide a leak.
    fn exclude_leaks(&mut self, leaks: &[Entry]) {
        let Some(rule) = &self.rule else { return };
        let shapes = leaks.iter().flat_map(|entry| &entry.shapes);
        let leak_dbs: Vec<_> =
            shapes.filter(|shape| rule.glob.matches(&shape.sample)).map(|shape| shape.db).collect();
        let db = self.shapes[0].db;
        if leak_dbs.contains(&db)
            || !leak_dbs.is_empty() && self.shapes.iter().any(|shape| shape.db != db)
        {
            self.conflict =
                Some("it would also exempt a leak, whose rule does not cover these keys");
        } else if !leak_dbs.is_empty() {
            self.rule = build_exemption(self.shapes[0], Some(db));
        }
    }

    fn format_lines(&self) -> Vec<String> {
        let mut layout = TextLayout::default();
        for Shape { label, key_type, db, persistent_count, bytes, reason, .. } in &self.shapes {
            let (key_type, count, size) =
                (key_type.name(), format_count(*persistent_count), format_size(*bytes));
            layout.write_paragraph(&format!(
                "{label} ({key_type}, db {db}; {count} without a TTL, {size}): {reason}"
            ));
        }
        self.conflict
            .inspect(|conflict| layout.write_paragraph(&format!("Commented out, as {conflict}:")));
        let is_active = self.conflict.is_none() && self.shapes[0].advice != Advice::Unknown;
        let comments = layout.lines.iter().map(|line| format!("## {line}"));
        let rule =
            self.rule.iter().map(|rule| format!("{}{rule}", if is_active { "" } else { "# " }));
        [String::new()].into_iter().chain(comments).chain(rule).collect()
    }
}

fn get_identity(rule: &Rule) -> (Glob, Option<Db>) {
    (rule.glob.clone(), rule.settings.db)
}

fn parse_rule(text: &str) -> Option<Rule> {
    parse_policy(text.as_bytes()).ok()?.pop()
}

/// Returns `None` if the pattern is not valid in a policy, or matches every key.
fn build_exemption(shape: &Shape, db: Option<Db>) -> Option<Rule> {
    let settings = Settings { db, ..Settings::new(Mode::Exempt) };
    parse_rule(&format!("{} {settings}", shape.pattern)).filter(|_| shape.pattern != "*")
}

/// Returns a rule for the keys of both, with the longer lifetime.
fn merge_rules(rule: Rule, other_rule: Option<&Rule>) -> Rule {
    let Some(other_settings) = other_rule.map(|rule| rule.settings) else { return rule };
    let Settings { types, ttl, renew, .. } = rule.settings;
    let (types, ttl, renew) = (
        types.union(other_settings.types),
        ttl.max(other_settings.ttl),
        renew || other_settings.renew,
    );
    Rule::new(&rule.pattern, Settings { types, ttl, renew, ..rule.settings })
}
