//! Compares output with a golden file. With `SAFESTR_UPDATE_GOLDEN` set, it rewrites the file.

use std::fs;
use std::path::Path;

#[track_caller]
pub fn assert_matches_golden(path: &Path, actual: &str) {
    if std::env::var_os("SAFESTR_UPDATE_GOLDEN").is_some() {
        return fs::write(path, actual).unwrap();
    }
    let expected = fs::read_to_string(path).unwrap();
    let line_pairs = actual.split('\n').zip(expected.split('\n'));
    for (line_number, (actual_line, expected_line)) in (1..).zip(line_pairs) {
        assert_eq!(actual_line, expected_line, "{}:{line_number}", path.display());
    }
    assert_eq!(actual, expected, "{}", path.display());
}

/// Checks a golden transcript: `> ` starts a command, `#` a comment, and the other non-empty lines
/// are the output that `run_command` returns for the preceding command.
#[track_caller]
pub fn assert_golden_transcript(path: &Path, mut run_command: impl FnMut(&str) -> Vec<String>) {
    let mut actual = String::new();
    for line in fs::read_to_string(path).unwrap().lines() {
        if let Some(command) = line.strip_prefix("> ") {
            actual += &format!("{line}\n");
            actual.extend(run_command(command).iter().map(|output| format!("{output}\n")));
        } else if line.is_empty() || line.starts_with("# ") {
            actual += &format!("{line}\n");
        }
    }
    assert_matches_golden(path, &actual);
}
