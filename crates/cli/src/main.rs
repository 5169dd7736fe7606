//! The `safestr` tool: audits a server or a snapshot, sweeps and undoes, and synchronizes rules
//! with a file.
#![forbid(unsafe_code)]

mod apply;
mod audit;
mod deadlines;
mod guard;
mod journal_option;
mod output;
mod prompt;
mod rules;
mod server;
mod status;
mod sweep;
mod undo;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

use output::ExitStatus;

/// Finds the keys that leak memory in Redis or Valkey, and manages the TTL rules that stop them.
#[derive(Parser)]
#[command(name = "safestr", version, after_help = MAIN_HELP)]
enum Command {
    /// Report which keys have no TTL and where the memory is; needs no module, and only reads
    #[command(after_help = AUDIT_HELP)]
    Audit(audit::Args),
    /// Give TTLs to the keys that lack one, after a preview; needs no module
    #[command(after_help = SWEEP_HELP)]
    Sweep(sweep::Args),
    /// Revert the TTLs that sweeps and rules gave, on every shard
    #[command(after_help = UNDO_HELP)]
    Undo(undo::Args),
    /// Parse a file of rules, and report the line of the first error
    #[command(after_help = CHECK_HELP)]
    Check {
        /// One rule a line, such as: session:* repair ttl 30m
        file: PathBuf,
    },
    /// Show how each node's rules differ from a file
    #[command(after_help = DIFF_HELP)]
    Diff(rules::diff::Args),
    /// Load a file of rules on every primary, and confirm it on every node
    #[command(after_help = APPLY_HELP)]
    Apply(apply::Args),
    /// Show each node's state, and the rules' counters and the violations of all nodes
    #[command(after_help = STATUS_HELP)]
    Status(status::Args),
}

const MAIN_HELP: &str = "\
Examples:
  safestr audit redis://localhost:6379
  safestr sweep ttl.rules redis://localhost:6379
  safestr undo redis://localhost:6379 --match 'session:*'
  safestr check ttl.rules
  safestr diff ttl.rules redis://localhost:6379
  safestr apply ttl.rules redis://localhost:6379 --save

A URL is redis://[user:password@]host[:port], rediss://… for TLS, unix:///path, or
redis+sentinel://host:port[,host:port]/name.
A password in REDISCLI_AUTH stays out of the process list.";

const AUDIT_HELP: &str = "\
Examples:
  safestr audit redis://localhost:6379
  safestr audit rediss://reader@cache.example.com:6380 --rate 20000 --html report.html
  safestr audit shard-*.rdb.gz
  safestr audit dump.rdb --rules ttl.rules --json
  safestr audit redis://localhost:6379 --emit-rules ttl.rules
  safestr audit redis://localhost:6379 --baseline last-week.json --fail-on growth

Exits with 0 after a report, with 1 if --fail-on applies, with 2 on an error, and with 130 if it
is interrupted.";

const SWEEP_HELP: &str = "\
Examples:
  echo 'session:* repair ttl 30m sweep' > ttl.rules
  safestr sweep ttl.rules redis://localhost:6379 --backup sessions.backup
  safestr sweep ttl.rules redis://localhost:6379 --min-idle 7d --max-changes 100000 --yes

Exits with 0 if it reached every key, with 2 if not, and with 130 if it is interrupted.
Running it again finishes the job.";

const UNDO_HELP: &str = "\
Examples:
  safestr undo redis://localhost:6379 --match 'session:*' --dry-run
  safestr undo redis://localhost:6379 --match '*' --backup sessions.backup

Exits with 0 if it missed no key, with 2 if it may have, and with 130 if it is interrupted.";

const CHECK_HELP: &str = "\
Example:
  safestr check ttl.rules

Exits with 0 if the file is valid, 1 if it is not, and 2 if it cannot be read.";

const DIFF_HELP: &str = "\
Example:
  safestr diff ttl.rules redis://localhost:6379

A line with - is a rule of the node, and one with + a rule of the file.
Exits with 0 if no node differs, 1 if one does, and 2 on an error.";

const APPLY_HELP: &str = "\
Example:
  REDISCLI_AUTH=secret safestr apply ttl.rules redis://admin@localhost:6379 --save

It first previews each sweep that the rules would start.
Exits with 0 if every node has the rules, and with 2, naming the nodes, if not.";

const STATUS_HELP: &str = "\
Example:
  safestr status redis://localhost:6379

Exits with 0 if it reached every node, and with 2 if not.";

fn main() -> ExitCode {
    let result = match Command::try_parse() {
        Ok(Command::Audit(args)) => audit::run_audit(&args),
        Ok(Command::Sweep(args)) => sweep::run_sweep(&args),
        Ok(Command::Undo(args)) => undo::run_undo(&args),
        Ok(Command::Check { file }) => rules::file::run_check(&file),
        Ok(Command::Diff(args)) => rules::diff::run_diff(&args),
        Ok(Command::Apply(args)) => apply::run_apply(&args),
        Ok(Command::Status(args)) => status::run_status(&args),
        Err(usage_error) if usage_error.use_stderr() => {
            output::print_error(&usage_error.to_string());
            Ok(ExitStatus::Error)
        }
        Err(help) => output::print_line(help.to_string().trim_end()).map(|()| ExitStatus::Success),
    };
    let status = result.unwrap_or_else(|error| {
        output::print_warning(format!("{error:#}"));
        ExitStatus::Error
    });
    ExitCode::from(status as u8)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;
    use clap_complete::Shell;
    use safestr_testkit::{assert_matches_golden, get_project_path};

    use super::*;

    fn assert_file_matches(path: &str, contents: Vec<u8>) {
        assert_matches_golden(&get_project_path(path), &String::from_utf8(contents).unwrap());
    }

    #[test]
    fn shipped_completions_match_the_options() {
        for (shell, name) in
            [(Shell::Bash, "safestr"), (Shell::Zsh, "_safestr"), (Shell::Fish, "safestr.fish")]
        {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "safestr", &mut script);
            assert_file_matches(&format!("crates/cli/completions/{name}"), script);
        }
    }

    #[test]
    fn shipped_man_pages_match_the_help() {
        let mut root = Command::command().disable_help_subcommand(true);
        root.build();
        for command in root.get_subcommands().chain([&root]) {
            let (man, mut page) = (clap_mangen::Man::new(command.clone()), Vec::new());
            man.render(&mut page).unwrap();
            assert_file_matches(&format!("crates/cli/man/{}", man.get_filename()), page);
        }
    }
}
