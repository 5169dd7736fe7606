//! Reads a rules file, and reports the line of the first error.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use safestr_core::policy::Policy;
use safestr_core::policy::file::parse_file;

use crate::output::{ExitStatus, format_quantity, print_error, print_line};

pub fn read_policy(path: &Path) -> Result<Policy> {
    parse_contents(path, &read_contents(path)?)
}

/// The `check` command.
pub fn run_check(path: &Path) -> Result<ExitStatus> {
    match parse_contents(path, &read_contents(path)?) {
        Ok(policy) => {
            let rule_count = format_quantity(policy.rules().len() as u64, "rule");
            print_line(format!("{}: {rule_count}", path.display()))?;
            Ok(ExitStatus::Success)
        }
        Err(error) => {
            print_error(&error.to_string());
            Ok(ExitStatus::Mismatch)
        }
    }
}

fn read_contents(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn parse_contents(path: &Path, contents: &[u8]) -> Result<Policy> {
    let rules = parse_file(contents).map_err(|error| anyhow!("{}:{error}", path.display()))?;
    Ok(Policy::from_rules(rules))
}
