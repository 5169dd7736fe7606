//! Compares whole reports with the files in `golden/`. `SAFESTR_UPDATE_GOLDEN=1` rewrites the files.
//!
//! A file starts with a keyspace in the format of `Keyspace::from_definition`.
//! Each `> ` line then gives options of `SAFE.AUDIT`, and is followed by the expected report.

use std::fs;
use std::path::Path;

use safestr_core::audit::{Options, Value};
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::escape_bytes;

use crate::keyspace::*;

fn run_audit(keyspace: &Keyspace, command: &str) -> Vec<String> {
    let (arguments, rules) = command.split_once(" RULES ").unwrap_or((command, ""));
    let arguments: Vec<_> = arguments.split(' ').collect();
    let find_value =
        |option| arguments.windows(2).find(|pair| pair[0] == option).map(|pair| pair[1]);
    let options = Options {
        policy: parse_policy(rules),
        match_pattern: find_value("MATCH").map(|pattern| Glob::new(pattern.as_bytes())),
        match_text: find_value("MATCH").map(Vec::from),
        shape_limit: find_value("TOP").map(|count| count.parse().unwrap()),
        db_filter: find_value("DB").map(|db| db.parse().unwrap()),
        ..create_options()
    };
    let (report, [sample_passes, count_passes, verify_passes]) = keyspace.run_passes(options, 0);
    if arguments.contains(&"TEXT") {
        return report.to_lines();
    }
    let summary =
        format!("passes: {sample_passes} sample, {count_passes} count, {verify_passes} verify");
    [summary, format_value(&report.to_value(), "")].into()
}

/// Writes an array of maps as a table, so that each field name appears once.
fn format_value(value: &Value, indent: &str) -> String {
    match value {
        Value::Nil => "nil".into(),
        Value::Integer(integer) => integer.to_string(),
        Value::Bytes(bytes) => escape_bytes(bytes),
        Value::Map(fields) => {
            let format_field = |(name, value): &(&str, Value)| match value {
                Value::Array(rows) if matches!(rows[..], [Value::Map(_), ..]) => {
                    format!("\n{name}:{}\n", format_value(value, "  "))
                }
                _ => format!(" {name}={}", format_value(value, indent)),
            };
            let text: String = fields.iter().map(format_field).collect();
            format!("{{{} }}", text.replace("\n\n", "\n").trim_end())
        }
        Value::Array(rows) => {
            let Some(Value::Map(first_row)) = rows.first() else {
                let items: Vec<_> = rows.iter().map(|item| format_value(item, indent)).collect();
                return format!("[{}]", items.join(" "));
            };
            let header: Vec<_> = first_row.iter().map(|(name, _)| name.to_string()).collect();
            let format_row = |row: &Value| {
                let Value::Map(fields) = row else { panic!("{row:?} is not a map") };
                fields.iter().map(|(_, value)| format_value(value, "    ")).collect()
            };
            let lines = [header].into_iter().chain(rows.iter().map(format_row));
            lines.map(|cells| format!("\n{indent}{}", cells.join(" | "))).collect()
        }
    }
}

#[test]
fn reports_match_the_golden_files() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/audit/golden");
    let paths: Vec<_> =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    let mut failures = Vec::new();
    for path in paths {
        let expected = fs::read_to_string(&path).unwrap();
        let definition = expected.split("\n> ").next().unwrap();
        let (keyspace, mut actual) =
            (Keyspace::from_definition(definition), definition.to_string());
        for command in expected.lines().filter(|line| line.starts_with("> ")) {
            actual += &format!("\n{command}\n{}\n", run_audit(&keyspace, command).join("\n"));
        }
        if std::env::var_os("SAFESTR_UPDATE_GOLDEN").is_some() {
            fs::write(&path, actual).unwrap();
        } else if actual != expected {
            let difference = actual
                .lines()
                .zip(expected.lines())
                .find(|(actual_line, expected_line)| actual_line != expected_line);
            failures.push(format!("{}: (actual, expected) = {difference:#?}", path.display()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
