//! Renders a report as lines of text. They are ASCII, so that redis-cli prints them unescaped.

use super::layout::TextLayout;
use crate::audit::format::{format_count, format_duration, format_size, truncate_middle};
use crate::audit::report::{Advice, NextStep, Report, RuleReport, Shape, SweepPreview};
use crate::audit::thresholds::*;
use crate::policy::rule::escape_bytes;

impl Report {
    pub fn to_lines(&self) -> Vec<String> {
        [self.format_findings(), self.format_next_step(None)].concat()
    }

    pub fn format_findings(&self) -> Vec<String> {
        let mut writer = TextWriter { report: self, layout: TextLayout::default() };
        writer.write_summary();
        writer.write_rules();
        writer.write_unruled_shapes();
        writer.write_libraries();
        writer.write_memory_usage();
        writer.layout.lines
    }

    /// `rules_path` names the file that `to_rules_file` has been written to.
    pub fn format_next_step(&self, rules_path: Option<&str>) -> Vec<String> {
        let Some(step) = self.find_next_step() else { return Vec::new() };
        let (explanation, commands) = self.describe_next_step(step, rules_path);
        let mut layout = TextLayout { lines: vec![String::new()] };
        layout.write_paragraph(&explanation);
        // Truncating or wrapping would change a command, so its line may exceed `MAX_LINE_WIDTH`.
        [layout.lines, commands].concat()
    }

    /// Returns an explanation, and the commands that it refers to.
    pub fn describe_next_step(
        &self,
        step: NextStep,
        rules_path: Option<&str>,
    ) -> (String, Vec<String>) {
        let format_preview = |path| format!("safestr sweep {path} <url> --dry-run");
        match (step, rules_path) {
            (NextStep::AddRule(_), Some(path)) => (
                format!(
                    "Next, edit the rules for the leaks as the header of {path} says, and preview them. This changes no key:"
                ),
                vec![format_preview(path)],
            ),
            (NextStep::AddRule(Shape { rule, .. }), _) if self.has_module => (
                "Next, watch the largest leak. This changes no key:".into(),
                rule.iter().map(|rule| format!("SAFE.POLICY SET {rule}")).collect(),
            ),
            (NextStep::AddRule(Shape { pattern, label, rule, .. }), _) => {
                // A pattern that needs a label is too long for a paragraph.
                let subject = rule
                    .as_ref()
                    .filter(|_| pattern == label)
                    .map_or(format!("for {label}"), |rule| format!("'{rule}'"));
                let explanation = format!(
                    "Next, write the rules to a file, starting with the rule {subject}. Edit them as its \
                     header says, and preview. This changes no key:"
                );
                (
                    explanation,
                    vec![
                        "safestr audit <url> --emit-rules ttl.rules".into(),
                        format_preview("ttl.rules"),
                    ],
                )
            }
            (NextStep::Sweep(Shape { label, .. }), _) => {
                let action =
                    "once every shape under its rule may expire, make that rule repair and sweep";
                (format!("Next, sweep the largest leak, {label}: {action}."), Vec::new())
            }
            (NextStep::ResolveConflict(Shape { label, reason, .. }), _) => {
                (format!("Next, the largest leak, {label}: {reason}."), Vec::new())
            }
            (NextStep::AskOwner(Shape { label, reason, .. }), _) => {
                (format!("Next, the largest unknown shape, {label}: {reason}"), Vec::new())
            }
        }
    }

    /// States how much memory is recoverable, and what to do about it.
    pub fn format_headline(&self) -> String {
        let [leak_totals, unknown_totals, keep_totals] =
            Advice::ALL.map(|advice| self.sum_by_advice(advice));
        let [leak_size, unknown_size, keep_size] =
            [leak_totals, unknown_totals, keep_totals].map(|totals| format_size(totals.bytes));
        let mut sentences = vec![match leak_totals.persistent_count {
            0 => "No leak is evident.".into(),
            _ => format!("Recoverable: {leak_size}, by sweeping the leaks."),
        }];
        sentences.extend(
            (unknown_totals.persistent_count > 0)
                .then(|| format!("Ask the owners about {unknown_size}.")),
        );
        sentences.extend((keep_totals.persistent_count > 0).then(|| format!("Keep {keep_size}.")));
        sentences.join(" ")
    }

    /// `None` if the server did not report its memory.
    pub fn format_server_memory(&self) -> Option<String> {
        let info = &self.server.info;
        let mut text = format!("{} used", format_size(info.used_memory?));
        match info.maxmemory {
            Some(0) => text += ", no maxmemory",
            Some(maxmemory) => text += &format!(" of {}", format_size(maxmemory)),
            None => {}
        }
        text.extend(info.maxmemory_policy.as_ref().map(|policy| format!(", {policy}")));
        text.extend(
            self.server.other_bytes.map(|bytes| format!("; {} is not in keys", format_size(bytes))),
        );
        Some(text)
    }
}

struct TextWriter<'a> {
    report: &'a Report,
    layout: TextLayout,
}

impl TextWriter<'_> {
    fn write_summary(&mut self) {
        let Self { report, layout } = self;
        let [keys, persistent_count] = [report.keys, report.persistent_count].map(format_count);
        let percent = (100 * report.persistent_count).checked_div(report.keys).unwrap_or(0);
        let size = format_size(report.persistent_bytes);
        layout.lines.push(format!(
            "{keys} keys; {persistent_count} ({percent}%) have no TTL and hold about {size}"
        ));
        layout.write_paragraph(&report.format_headline());
        report
            .format_server_memory()
            .inspect(|memory| layout.write_paragraph(&format!("Server: {memory}.")));
        report.server.notes.iter().for_each(|note| layout.write_paragraph(note));
    }

    fn write_rules(&mut self) {
        let count_violations = |report: &RuleReport| report.no_ttl_count + report.over_max_count;
        let mut rules: Vec<_> = self.report.iter_previews().collect();
        rules
            .sort_by_key(|(report, ..)| std::cmp::Reverse((count_violations(report), report.keys)));
        let (listed_rules, omitted_rules) = rules.split_at(rules.len().min(MAX_TEXT_RULES));
        let rows = listed_rules.iter().map(|(report, ..)| {
            let [keys, no_ttl_count, over_max_count, other_type] =
                [report.keys, report.no_ttl_count, report.over_max_count, report.other_type]
                    .map(format_count);
            let mode = report.rule.settings.mode.name().into();
            [format_rule_name(report), mode, keys, no_ttl_count, over_max_count, other_type]
        });
        self.layout
            .write_table(["Rule", "mode", ">keys", ">no-ttl", ">over-max", ">other-type"], rows);
        self.write_omitted_count(
            omitted_rules.len() as u64,
            "rules, which the reply without TEXT lists",
        );

        for (is_enforcing, edit_description) in [
            (true, "Adding sweep to the repair and reject rules"),
            (false, "Making the audit rules repair and sweep"),
        ] {
            let reports = (self.report.rules.iter())
                .filter(|report| report.rule.settings.mode.is_enforcing() == is_enforcing);
            if let key_count @ 1.. = reports.map(count_violations).sum() {
                self.layout.lines.push(format!(
                    "{edit_description} would change {} keys.",
                    format_count(key_count)
                ));
            }
        }
        for &(report, previews, omitted_count) in listed_rules {
            let rows = previews.iter().map(|SweepPreview { shape, changed_count }| {
                let [label, db, key_type] = format_identity(shape);
                let [changed_count, keys] = [*changed_count, shape.keys].map(format_count);
                let cells =
                    [label, db, key_type, changed_count, keys, shape.advice.as_str().into()];
                (cells, (shape.advice == Advice::Keep).then_some(&*shape.reason))
            });
            let heading = format!("Sweep of {}", format_rule_name(report));
            self.layout.write_annotated_table(
                [&heading, ">db", "type", ">changes", ">of", "advice"],
                rows,
            );
            self.write_omitted_count(omitted_count, "shapes, none of them rarer");
        }
    }

    fn write_unruled_shapes(&mut self) {
        let report = self.report;
        let (mut shapes, mut omitted_counts) = (Vec::new(), Vec::new());
        for (advice, default_count) in
            [(Advice::Leak, MAX_TEXT_LEAKS), (Advice::Unknown, MAX_TEXT_UNKNOWN_SHAPES)]
        {
            let all_shapes: Vec<_> =
                report.unruled_shapes.iter().filter(|shape| shape.advice == advice).collect();
            let (listed_shapes, omitted_count) = report.limit_rows(&all_shapes, default_count);
            shapes.extend_from_slice(listed_shapes);
            let bytes = all_shapes[listed_shapes.len()..].iter().map(|shape| shape.bytes).sum();
            let [count, size] = [format_count(omitted_count), format_size(bytes)];
            omitted_counts.extend(
                (omitted_count > 0).then(|| format!("{count} more {} ({size})", advice.as_str())),
            );
        }
        let rows = shapes.iter().map(|shape| {
            let [label, db, key_type] = format_identity(shape);
            let [persistent_count, keys] = [shape.persistent_count, shape.keys].map(format_count);
            let idle_percent = shape.idle_histogram.map_or("-".into(), |histogram| {
                format!(
                    "{}%",
                    100 * histogram.count_durations_from(MIN_LONG_IDLE_MS) / shape.persistent_count
                )
            });
            let (size, advice) = (format_size(shape.bytes), shape.advice.as_str().into());
            (
                [label, db, key_type, persistent_count, keys, size, idle_percent, advice],
                Some(&*shape.reason),
            )
        });
        let headings =
            ["No rule", ">db", "type", ">no-ttl", ">of", ">memory", ">idle>7d", "advice"];
        self.layout.write_annotated_table(headings, rows);
        if !omitted_counts.is_empty() {
            self.layout.write_paragraph(&format!(
                "and {}; TOP or --top lists more",
                omitted_counts.join(" and ")
            ));
        }
    }

    fn write_libraries(&mut self) {
        let libraries = self.report.group_by_library();
        let (listed_libraries, omitted_count) =
            self.report.limit_rows(&libraries, MAX_TEXT_LIBRARIES);
        let rows = listed_libraries.iter().map(|library| {
            let [shape_count, persistent_count] =
                [library.shapes.len() as u64, library.totals.persistent_count].map(format_count);
            let cells = [
                library.name.into(),
                shape_count,
                persistent_count,
                format_size(library.totals.bytes),
                "keep".into(),
            ];
            (cells, Some(&*library.shapes[0].reason))
        });
        self.layout
            .write_annotated_table(["Needed by", ">shapes", ">no-ttl", ">memory", "advice"], rows);
        if omitted_count > 0 {
            let omitted_libraries = &libraries[listed_libraries.len()..];
            let names = omitted_libraries.iter().map(|library| library.name);
            let mut text = names.take(MAX_TEXT_LIBRARY_NAMES).collect::<Vec<_>>().join(", ");
            if let Some(count @ 1..) = omitted_libraries.len().checked_sub(MAX_TEXT_LIBRARY_NAMES) {
                text += &format!(" and {count} more");
            }
            self.layout.write_paragraph(&format!("and by {text}"));
        }
    }

    fn write_memory_usage(&mut self) {
        let Self { report, layout } = self;
        let rows = report.limit_rows(&report.expiring_shapes, MAX_TEXT_MEMORY_ROWS).0.iter().map(
            |shape| {
                let [label, db, key_type] = format_identity(shape);
                let (keys, ttl) =
                    (format_count(shape.keys - shape.persistent_count), format_duration(shape.ttl));
                [label, db, key_type, keys, format_size(shape.expiring_bytes), ttl]
            },
        );
        layout.write_table(["With a TTL", ">db", "type", ">keys", ">memory", ">longest"], rows);
        let buckets = report.histogram.iter().filter(|&(_, count)| count > 0);
        let buckets: Vec<_> =
            buckets.map(|(label, count)| format!("{} {label}", format_count(count))).collect();
        if !buckets.is_empty() {
            layout.write_paragraph(&format!("TTLs: {}", buckets.join("; ")));
        }
        let rows =
            report.limit_rows(&report.largest_keys, MAX_TEXT_MEMORY_ROWS).0.iter().map(|key| {
                let name = truncate_middle(&escape_bytes(&key.key), MAX_QUOTED_NAME_WIDTH);
                let (db, key_type) = (key.db.to_string(), key.key_type.name().into());
                let length = key.length.map_or("-".into(), format_count);
                [name, db, key_type, length, format_size(key.bytes), format_duration(key.ttl)]
            });
        layout.write_table(["Largest keys", ">db", "type", ">length", ">memory", ">TTL"], rows);
    }

    fn write_omitted_count(&mut self, count: u64, description: &str) {
        self.layout
            .lines
            .extend((count > 0).then(|| format!("and {} more {description}", format_count(count))));
    }
}

fn format_identity(shape: &Shape) -> [String; 3] {
    [shape.label.clone(), shape.db.to_string(), shape.key_type.name().into()]
}

fn format_rule_name(report: &RuleReport) -> String {
    let db_option = report.rule.settings.db.map(|db| format!(" db {db}"));
    report.rule.format_pattern() + &db_option.unwrap_or_default()
}
