//! The `diff` command.

use std::path::PathBuf;

use anyhow::Result;

use super::policy_diff::format_diff;
use super::{connect_nodes, file, module};
use crate::output::{ExitStatus, print_line};
use crate::server::login;

#[derive(clap::Args)]
pub struct Args {
    /// The rules that every node should have
    file: PathBuf,
    /// A primary, or any node of a cluster
    url: String,
    #[command(flatten)]
    connection: login::Options,
}

pub fn run_diff(args: &Args) -> Result<ExitStatus> {
    let expected = file::read_policy(&args.file)?;
    let mut topology = connect_nodes(&args.url, &args.connection)?;
    let mut status = ExitStatus::Success;
    for member in &mut topology.members {
        let Some(rules) = member.run_operation(module::get_policy) else { continue };
        let diff = format_diff(&rules, &expected);
        if diff.is_empty() {
            print_line(format!("{}: same", member.address))?;
            if member.run_operation(module::is_policy_saved) == Some(Some(false)) {
                print_line("  not saved: a restart would load other rules")?;
            }
        } else {
            print_line(format!("{}: differs{diff}", member.address))?;
            status = ExitStatus::Mismatch;
        }
    }
    Ok(if topology.report_node_errors() > 0 { ExitStatus::Error } else { status })
}
