//! The status report as text.

use safestr_core::audit::format::format_count;
use safestr_core::policy::counters::Counter;
use serde_json::Value as Json;

const MAX_LOG_ROWS: usize = 10;

type TableRow = Vec<String>;

pub fn render_report(report: &Json) -> String {
    let [nodes, rules, log] = ["nodes", "rules", "log"]
        .map(|name| report[name].as_array().expect("the report has this list"));
    let mut sections = vec![render_table(
        "node role server module policy saved sweep",
        nodes.iter().map(format_node),
    )];
    let digests: Vec<_> = nodes
        .iter()
        .filter(|node| node["error"].is_null())
        .map(|node| &node["policy-digest"])
        .collect();
    if digests.iter().any(|digest| digest != &digests[0]) {
        sections.push("The nodes have different rules: run safestr diff.".into());
    }
    if !rules.is_empty() {
        let header = format!("rule mode db nodes {}", Counter::ALL.map(Counter::name).join(" "));
        let fields = header.replacen("rule", "pattern", 1);
        sections.push(render_table(&header, rules.iter().map(|rule| format_fields(rule, &fields))));
    }
    if !log.is_empty() {
        let fields = "count outcome command rule db age-seconds user client name key";
        sections.push(render_table(
            fields,
            log.iter().take(MAX_LOG_ROWS).map(|group| format_fields(group, fields)),
        ));
    }
    if log.len() > MAX_LOG_ROWS {
        sections.push(format!("--json lists all {} groups of the log.", log.len()));
    }
    sections.join("\n\n")
}

fn format_node(node: &Json) -> TableRow {
    let mut row = format_fields(node, "address role server version policy-digest saved");
    let sweep = &node["sweep"];
    row.push(match sweep {
        Json::Null => format_value(sweep),
        _ => format!("{} of {}", format_value(&sweep["scanned"]), format_value(&sweep["total"])),
    });
    if !node["error"].is_null() {
        row[2] = "error".into();
    }
    row
}

fn format_fields(entry: &Json, names: &str) -> TableRow {
    names.split(' ').map(|name| format_value(&entry[name])).collect()
}

/// Escapes control characters, since a key name could otherwise send commands to the terminal.
fn format_value(value: &Json) -> String {
    let escape_character = |character: char| match character.is_control() {
        true => character.escape_default().to_string(),
        false => character.into(),
    };
    match value {
        Json::String(text) => text.chars().map(escape_character).collect(),
        Json::Bool(flag) => if *flag { "yes" } else { "no" }.into(),
        _ => value.as_u64().map_or("-".into(), format_count),
    }
}

fn render_table(header: &str, rows: impl Iterator<Item = TableRow>) -> String {
    let rows: Vec<TableRow> =
        [header.split(' ').map(String::from).collect()].into_iter().chain(rows).collect();
    let get_width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(get_width).collect();
    let render_row = |row: &TableRow| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_string()
    };
    rows.iter().map(render_row).collect::<Vec<_>>().join("\n")
}
