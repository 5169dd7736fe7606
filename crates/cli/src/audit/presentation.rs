//! The options that determine an audit's output and exit status.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use safestr_core::audit::{Advice, Report, ShapeLimit};

use super::baseline::{Baseline, Comparison};
use super::{AuditOutput, destination, html, json, rules_file};
use crate::output::{ExitStatus, format_quantity, print_line, print_warning};

#[derive(clap::Args)]
#[group(id = "presentation")]
pub struct Options {
    /// Print JSON, with the field names of SAFE.AUDIT
    #[arg(long, conflicts_with = "html")]
    json: bool,
    /// Write one self-contained page, with the ids in key names masked
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// List this many shapes; with --json the default is all
    #[arg(long, value_name = "N|all")]
    top: Option<ShapeLimit>,
    /// Write a rules file: audit for each leak, exempt for each keep
    #[arg(long, value_name = "FILE")]
    emit_rules: Option<PathBuf>,
    /// Show the growth since this earlier --json report
    #[arg(long, value_name = "FILE", required_if_eq("fail_on", "growth"))]
    baseline: Option<PathBuf>,
    /// Exit with 1 if there is a leak, or if keys without a TTL have grown
    #[arg(long, value_name = "leak|growth", value_delimiter = ',', hide_possible_values = true)]
    #[arg(ignore_case = true)]
    fail_on: Vec<FailureCondition>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FailureCondition {
    Leak,
    Growth,
}

/// Created before the audit, so that an unusable file does not waste it.
pub struct Presenter<'a> {
    options: &'a Options,
    baseline: Option<Baseline>,
}

impl<'a> Presenter<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        ensure!(
            options.html.is_none() || options.html != options.emit_rules,
            "--html and --emit-rules name the same file"
        );
        options.html.as_deref().map(html::check_destination).transpose()?;
        options.emit_rules.as_deref().map(rules_file::check_destination).transpose()?;
        let baseline = options.baseline.as_deref().map(Baseline::read_file).transpose()?;
        Ok(Self { options, baseline })
    }

    pub fn present_report(&self, mut output: AuditOutput) -> Result<ExitStatus> {
        let options = self.options;
        output.report.shape_limit = options.top.or(options.json.then_some(ShapeLimit::ALL));
        let AuditOutput { report, notes, .. } = &output;
        let comparison = self
            .baseline
            .as_ref()
            .map(|baseline| baseline.compare_with_report(report))
            .transpose()?;
        // This is no error, since another node of a cluster has another address for the same data.
        if let Some(baseline_address) = self.baseline.as_ref().and_then(Baseline::get_address)
            && output.address.as_ref().is_some_and(|address| address != baseline_address)
        {
            print_warning(format!(
                "the baseline is a report on {baseline_address:?}, not on this address"
            ));
        }
        if let Some(path) = &options.emit_rules {
            // The file may have been edited during the audit.
            rules_file::check_destination(path)?;
            rules_file::write_rules(path, report)?;
        }
        if let Some(path) = &options.html {
            destination::write_file(path, &html::render_page(&output, comparison.as_ref()))?;
            notes.iter().for_each(print_warning);
        } else if options.json {
            print_line(format!("{:#}", json::render_document(&output, comparison.as_ref())))?;
        } else {
            let mut lines: Vec<_> = notes.iter().map(|note| format!("Note: {note}")).collect();
            lines.extend(report.format_findings());
            lines.extend(comparison.iter().flat_map(|comparison| comparison.to_lines(report)));
            let rules_path = options.emit_rules.as_ref().map(|path| path.to_string_lossy());
            lines.extend(report.format_next_step(rules_path.as_deref()));
            print_line(lines.join("\n"))?;
        }

        let conditions = options.fail_on.iter();
        let failures: Vec<_> = conditions
            .filter_map(|condition| condition.find_failure(report, comparison.as_ref()))
            .collect();
        failures.iter().for_each(print_warning);
        Ok(if failures.is_empty() { ExitStatus::Success } else { ExitStatus::Mismatch })
    }
}

impl FailureCondition {
    /// Returns a message if the condition holds.
    fn find_failure(self, report: &Report, comparison: Option<&Comparison>) -> Option<String> {
        match self {
            Self::Leak => {
                let key_count = report.sum_by_advice(Advice::Leak).persistent_count;
                (key_count > 0).then(|| {
                    format!("--fail-on leak: leaks hold {}", format_quantity(key_count, "key"))
                })
            }
            Self::Growth => comparison
                .filter(|comparison| comparison.has_grown)
                .map(|comparison| format!("--fail-on growth: {}", comparison.format_summary())),
        }
    }
}
