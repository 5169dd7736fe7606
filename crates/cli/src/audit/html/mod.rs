//! The report as one HTML page. It loads no resource and runs no script.
//!
//! The page is meant to be passed on, so it shows only masked key names. `maud` escapes all text.

mod charts;

use std::path::Path;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use safestr_core::audit::format::{format_count, format_duration, format_size, format_time};
use safestr_core::audit::{Advice, Report, RuleReport, Shape, SweepPreview};
use safestr_core::policy::text;

use super::baseline::Comparison;
use super::{AuditOutput, destination};
use crate::output::{format_quantity, format_rule};
use charts::{render_bar, render_idle_chart, render_memory_chart, render_ttl_chart};

const STYLESHEET: &str = include_str!("page.css");
/// The default length of each list of shapes.
const DEFAULT_SHAPE_COUNT: usize = 10;

pub fn check_destination(path: &Path) -> Result<()> {
    let is_html = |header: &[u8]| header.eq_ignore_ascii_case(DOCTYPE.0.as_bytes());
    destination::check_destination(path, DOCTYPE.0.len() as u64, is_html, "an HTML page")
}

pub fn render_page(
    AuditOutput { source, report, notes, .. }: &AuditOutput,
    comparison: Option<&Comparison>,
) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy"
                    content="default-src 'none'; style-src 'unsafe-inline'";
                title { "TTL audit of " (source) }
                style { (PreEscaped(STYLESHEET)) }
            }
            body {
                h1 { "TTL audit of " code { (source) } }
                p { small {
                    time { (format_time(report.time)) }
                    @if let Some(memory) = report.format_server_memory() { ". Server: " (memory) "." }
                } }
                p.headline { (report.format_headline()) }
                (render_totals(report))
                @for note in notes.iter() { p.note { (note.to_string()) } }
                @for note in &report.server.notes { p.note { (note) } }
                div.charts { (render_memory_chart(report)) (render_idle_chart(report)) }
                (render_unruled_shapes(report))
                (render_libraries(report))
                @if let Some(comparison) = comparison { (render_growth(report, comparison)) }
                (render_rules(report))
                (render_expiring_shapes(report))
                (render_ttl_chart(report))
                (render_largest_keys(report))
                (render_next_step(report))
                footer {
                    "Made by safestr " (env!("CARGO_PKG_VERSION"))
                    ". A shape is the keys whose names differ only in their ids. Sizes and idle times "
                    "are estimates. The ids in key names are masked."
                }
            }
        }
    };
    page.into_string()
}

fn render_totals(report: &Report) -> Markup {
    html! {
        dl.totals {
            div { dt { "Recoverable" } dd.leak { (format_size(report.sum_by_advice(Advice::Leak).bytes)) } }
            div { dt { "Memory without a TTL" } dd { (format_size(report.persistent_bytes)) } }
            div { dt { "Keys without a TTL" } dd { (format_count(report.persistent_count)) } }
            div { dt { "Keys" } dd { (format_count(report.keys)) } }
        }
    }
}

fn render_unruled_shapes(report: &Report) -> Markup {
    let sections = [
        (
            Advice::Leak,
            "Leaks",
            "These audit rules only count violations, and change no key. Click to select them.",
        ),
        (
            Advice::Unknown,
            "Questions for the keys' owners",
            "Use one of these rules only if the owner agrees.",
        ),
    ];
    let max_bytes = report.unruled_shapes.first().map_or(0, |shape| shape.bytes);
    let mut accepted_rules = String::new();
    let mut format_line = |rule: &str| {
        // Shapes of two types can share a pattern, but a policy has one rule for it.
        if text::parse_policy(format!("{accepted_rules}{rule}").as_bytes()).is_err() {
            return format!("# Or, in place of the rule with this pattern: {rule}\n");
        }
        accepted_rules += &format!("{rule}\n");
        format!("{rule}\n")
    };
    html! {
        @for (advice, heading, caption) in sections {
            @let shapes: Vec<_> = report.unruled_shapes.iter().filter(|shape| shape.advice == advice).collect();
            @let (shapes, omitted_count) = report.limit_rows(&shapes, DEFAULT_SHAPE_COUNT);
            @if !shapes.is_empty() { h2 { (heading) } }
            @for shape in shapes { (render_shape(shape, max_bytes)) }
            (render_omitted_count(omitted_count, "Smaller shapes"))
            @let rules: String = shapes.iter().filter_map(|shape| shape.rule.as_deref()).map(&mut format_line).collect();
            @if !rules.is_empty() { p { small { (caption) } } pre { (rules) } }
        }
    }
}

fn render_shape(shape: &Shape, max_bytes: u64) -> Markup {
    html! {
        article {
            header { code { (shape.label) } (render_advice(shape.advice)) small { (format_location(shape)) } }
            (render_bar(&[(shape.advice.as_str(), shape.bytes)], max_bytes))
            p { b { (format_size(shape.bytes)) } " in " (format_key_count(shape.persistent_count)) " without a TTL: " (shape.reason) }
            p { small {
                "Example: " code { (shape.masked_sample) }
                @if !shape.evidence.is_empty() { ". Evidence:" }
                @for sign in &shape.evidence { " " span.sign { (sign.code()) } }
            } }
        }
    }
}

fn render_libraries(report: &Report) -> Markup {
    let libraries = report.group_by_library();
    html! {
        @if !libraries.is_empty() { h2 { "Keys to keep" } }
        @for library in &libraries {
            details {
                summary {
                    b { (library.name) } ": " (format_size(library.totals.bytes)) " in "
                    (format_key_count(library.totals.persistent_count))
                }
                @let (shapes, omitted_count) = report.limit_rows(&library.shapes, DEFAULT_SHAPE_COUNT);
                table {
                    @for shape in shapes {
                        tr {
                            td { code { (shape.label) } small { (format_location(shape)) ": " (shape.reason) } }
                            td.number { (format_size(shape.bytes)) }
                        }
                    }
                }
                (render_omitted_count(omitted_count, "Smaller shapes"))
            }
        }
    }
}

fn render_growth(report: &Report, comparison: &Comparison) -> Markup {
    let (shape_rows, omitted_count) = comparison.format_shape_rows(report);
    let key_rows = comparison.format_key_rows(|key| key.masked_key.clone());
    html! {
        h2 { "Growth" }
        p { (comparison.format_summary()) }
        @if !shape_rows.is_empty() {
            table {
                tr { th { "Shape" } th.number { "Keys a day" } th.number { "Memory a day" } }
                @for [label, db, key_type, _, daily_keys, daily_size, advice] in shape_rows {
                    tr {
                        td { code { (label) } small { (key_type) ", database " (db) ": " (advice) } }
                        td.number { (daily_keys) } td.number { (daily_size) }
                    }
                }
            }
        }
        (render_omitted_count(omitted_count, "Shapes with less growth"))
        @if !key_rows.is_empty() {
            table {
                tr { th { "Large key" } th.number { "Memory" } th.number { "Memory a day" } }
                @for [name, size, daily_size] in key_rows {
                    tr { td { code { (name) } } td.number { (size) } td.number { (daily_size) } }
                }
            }
        }
    }
}

fn render_expiring_shapes(report: &Report) -> Markup {
    let (shapes, omitted_count) = report.limit_rows(&report.expiring_shapes, DEFAULT_SHAPE_COUNT);
    html! {
        @if !shapes.is_empty() {
            h2 { "Keys with a TTL" }
            table {
                tr { th { "Shape" } th.number { "Memory" } th.number { "Longest TTL" } }
                @for shape in shapes {
                    tr {
                        td {
                            code { (shape.label) }
                            small { (format_key_count(shape.keys - shape.persistent_count)) ", " (format_location(shape)) }
                        }
                        td.number { (format_size(shape.expiring_bytes)) }
                        td.number { (format_duration(shape.ttl)) }
                    }
                }
            }
        }
        (render_omitted_count(omitted_count, "Smaller shapes"))
    }
}

fn render_next_step(report: &Report) -> Markup {
    html! {
        @if let Some(step) = report.find_next_step() {
            h2 { "Next step" }
            @let (explanation, commands) = report.describe_next_step(step, None);
            p { (explanation) }
            @for command in commands { p.command { code { (command) } } }
        }
    }
}

fn render_rules(report: &Report) -> Markup {
    html! {
        @if !report.rules.is_empty() { h2 { "What the rules cover" } }
        @for (rule, previews, omitted_count) in report.iter_previews() {
            article { (render_rule(rule, previews)) (render_omitted_count(omitted_count, "More common shapes")) }
        }
    }
}

fn render_rule(report: &RuleReport, previews: &[SweepPreview]) -> Markup {
    html! {
        header { code { (format_rule(&report.rule)) } }
        p {
            (format_key_count(report.keys)) ": " (format_count(report.no_ttl_count)) " without a TTL ("
            (format_size(report.bytes)) "), " (format_count(report.over_max_count)) " over the maximum, "
            (format_count(report.other_type)) " of another type."
        }
        @if !previews.is_empty() {
            table {
                tr { th { "A sweep would change, rarest first" } th.number { "Keys" } }
                @for change in previews {
                    @let shape = &change.shape;
                    tr {
                        td {
                            code { (shape.label) } " " (render_advice(shape.advice))
                            small { (format_location(shape)) ": " (shape.reason) }
                        }
                        td.number { (format_count(change.changed_count)) small { "of " (format_count(shape.keys)) } }
                    }
                }
            }
        }
    }
}

fn render_largest_keys(report: &Report) -> Markup {
    html! {
        h2 { "Largest keys" }
        table {
            tr { th { "Key" } th.number { "Memory" } th.number { "TTL" } }
            @for key in &report.largest_keys {
                tr {
                    td {
                        code { (key.masked_key) }
                        small {
                            (key.key_type.name())
                            @if let Some(length) = key.length { " of length " (format_count(length)) }
                            ", database " (key.db)
                        }
                    }
                    td.number { (format_size(key.bytes)) }
                    td.number { @if key.ttl.is_some() { (format_duration(key.ttl)) } @else { "none" } }
                }
            }
        }
    }
}

fn render_advice(advice: Advice) -> Markup {
    html! { span.advice.(advice.as_str()) { (advice.as_str()) } }
}

fn render_omitted_count(count: u64, description: &str) -> Markup {
    html! { @if count > 0 { p { small { (description) " that are not shown: " (format_count(count)) ". Use --top." } } } }
}

fn format_location(shape: &Shape) -> String {
    format!("{}, database {}", shape.key_type.name(), shape.db)
}

fn format_key_count(count: u64) -> String {
    format_quantity(count, "key")
}
