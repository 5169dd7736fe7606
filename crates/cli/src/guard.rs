//! The preview of a sweep, and the checks that `sweep` and `apply` make before they start one.

use std::num::NonZeroU32;

use anyhow::{Result, bail, ensure};
use safestr_core::audit::format::format_count;
use safestr_core::audit::{Advice, RuleReport, SweepPreview, TextLayout};
use safestr_core::policy::Policy;
use serde_json::{Value as Json, json};

use crate::audit::notes::{Note, Notes};
use crate::audit::preview_rules;
use crate::deadlines::Target;
use crate::output::{format_quantity, format_rule};

/// The text lists every `keep` shape, and this many others for each rule, rarest first.
const MAX_LISTED_SHAPES: usize = 50;

#[derive(clap::Args)]
pub struct GuardOptions {
    /// Sweep even keys whose advice is keep, or that the preview cannot check
    #[arg(long)]
    pub force: bool,
    /// Refuse a sweep that would change more keys than this
    #[arg(long, value_name = "N")]
    pub max_changes: Option<u64>,
}

pub struct Preview {
    /// The rules with `sweep`, with every shape in which they would change a key.
    rules: Vec<RuleReport>,
    notes: Notes,
    has_volatile_policy: bool,
}

impl GuardOptions {
    pub fn check_change_count(&self, change_count: u64) -> Result<()> {
        if let Some(max_changes) =
            self.max_changes.filter(|&max_changes| change_count > max_changes)
        {
            let keys = format_quantity(change_count, "key");
            bail!(
                "nothing was changed: the sweep would change {keys}, more than --max-changes {max_changes}"
            );
        }
        Ok(())
    }
}

impl Preview {
    pub fn query(target: &Target, policy: &Policy, rate: Option<NonZeroU32>) -> Result<Self> {
        let Target { login, is_node_only, interrupt, db_filter } = target;
        let run_audit = |db| preview_rules(login, *is_node_only, db, policy, rate, interrupt);
        // Keys in another database can identify a library, so all are read if the user may.
        let (report, notes) = match run_audit(None) {
            Ok((report, notes)) if report.db_filter.is_none() => (report, notes),
            result if db_filter.is_none() => result?,
            _ => run_audit(*db_filter)?,
        };
        let has_volatile_policy = report.server.info.has_volatile_policy() == Some(true);
        let mut rules = report.rules;
        rules.retain(|report| report.rule.settings.sweep);
        for report in &mut rules {
            report.shapes.retain(|preview| db_filter.is_none_or(|db| db == preview.shape.db));
        }
        Ok(Self { rules, notes, has_volatile_policy })
    }

    fn iter_shapes(&self) -> impl Iterator<Item = (&RuleReport, &SweepPreview)> {
        self.rules.iter().flat_map(|report| report.shapes.iter().map(move |shape| (report, shape)))
    }

    pub fn count_changes(&self) -> u64 {
        self.iter_shapes().map(|(_, preview)| preview.changed_count).sum()
    }

    pub fn has_every_database(&self) -> bool {
        !self.notes.contains(&Note::NoSelect)
    }

    pub fn check_kept_shapes(&self, options: &GuardOptions) -> Result<()> {
        if options.force {
            return Ok(());
        }
        let mut kept_shapes =
            self.iter_shapes().filter(|(_, preview)| preview.shape.advice == Advice::Keep);
        if let Some((report, SweepPreview { shape, .. })) = kept_shapes.next() {
            let other_shapes_text = match kept_shapes.count() {
                0 => String::new(),
                count => format!(" and {}", format_quantity(count as u64, "more shape")),
            };
            bail!(
                "nothing was changed: the rule '{}' reaches {}{other_shapes_text} with the advice keep ({}). \
                 Narrow the rule, exempt these keys, or add --force",
                format_rule(&report.rule),
                shape.label,
                shape.reason
            );
        }
        ensure!(
            !self.notes.contains(&Note::NoObservations),
            "nothing was changed: the module may have seen which keys the application keeps, but \
             SAFE.LOG is denied. Allow it, or add --force"
        );
        Ok(())
    }

    pub fn format_text(&self) -> String {
        let mut layout = TextLayout::default();
        layout.write_paragraph(&format!(
            "The rules reach {} to sweep.",
            format_quantity(self.count_changes(), "key")
        ));
        let is_relevant_note =
            |note: &&Note| matches!(note, Note::OnlyNode | Note::NoSelect | Note::NoFieldTtls);
        for note in self.notes.iter().filter(is_relevant_note) {
            layout.write_paragraph(&format!("Note: {note}"));
        }
        if self.has_volatile_policy {
            layout.write_paragraph(
                "Note: Under this server's volatile-* maxmemory-policy, a key that gets a TTL can be \
                 evicted at once.",
            );
        }
        for RuleReport { rule, shapes, .. } in &self.rules {
            let (listed_shapes, omitted_shapes): (Vec<_>, Vec<_>) = (shapes.iter().enumerate())
                .partition(|(index, preview)| {
                    *index < MAX_LISTED_SHAPES || preview.shape.advice == Advice::Keep
                });
            let rows = listed_shapes.iter().map(|(_, SweepPreview { shape, changed_count })| {
                let [changed, keys] = [*changed_count, shape.keys].map(format_count);
                let (key_type, advice) =
                    (shape.key_type.name().into(), shape.advice.as_str().into());
                let cells =
                    [shape.label.clone(), shape.db.to_string(), key_type, changed, keys, advice];
                (cells, (shape.advice == Advice::Keep).then_some(&*shape.reason))
            });
            let heading = format!("Sweep of {}", rule.format_pattern());
            layout.write_annotated_table(
                [&heading, ">db", "type", ">changes", ">of", "advice"],
                rows,
            );
            if !omitted_shapes.is_empty() {
                let changed_count =
                    omitted_shapes.iter().map(|(_, preview)| preview.changed_count).sum();
                layout.write_paragraph(&format!(
                    "{} in {} are not listed.",
                    format_quantity(changed_count, "change"),
                    format_quantity(omitted_shapes.len() as u64, "larger shape")
                ));
            }
        }
        layout.lines.join("\n") + "\n"
    }

    pub fn to_json(&self) -> Json {
        let to_object =
            |(report, SweepPreview { shape, changed_count }): (&RuleReport, &SweepPreview)| {
                json!({
                    "rule": format_rule(&report.rule),
                    "pattern": shape.pattern,
                    "db": shape.db,
                    "type": shape.key_type.name(),
                    "keys": shape.keys,
                    "changed": changed_count,
                    "advice": shape.advice.as_str(),
                    "why": shape.reason,
                })
            };
        self.iter_shapes().map(to_object).collect()
    }
}
