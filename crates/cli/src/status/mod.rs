//! The `status` command: the nodes, their rules' counters and their logs, as one report.

mod merge;
mod query;
mod text;

use anyhow::Result;
use serde_json::json;

use crate::output::{ExitStatus, print_line};
use crate::server::login::{self, Login};
use crate::server::topology::{DiscoveryScope, Topology};

#[derive(clap::Args)]
pub struct Args {
    /// A primary, or any node of a cluster
    url: String,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: login::Options,
}

pub fn run_status(args: &Args) -> Result<ExitStatus> {
    let login = Login::new(&args.url, &args.connection)?;
    let scope = DiscoveryScope::AllNodes.apply_node_only(args.connection.node_only);
    let mut topology = Topology::discover(&login, scope)?;
    let (mut nodes, mut rules, mut log) = (Vec::new(), Vec::new(), Vec::new());
    for member in &mut topology.members {
        let status = member.run_operation(query::query_node).unwrap_or_default();
        let error = member.node.as_ref().err().map(|error| format!("{error:#}"));
        nodes.push(json!({
            "address": member.address,
            "role": status.role.unwrap_or(member.role).name(),
            "server": status.server,
            "version": status.module_version,
            "policy-digest": status.policy_digest,
            "saved": status.is_policy_saved,
            "sweep": status.sweep.map(|(scanned, total)| json!({"scanned": scanned, "total": total})),
            "error": error,
        }));
        rules.extend(status.rules);
        log.extend(status.log);
    }
    let report =
        json!({"nodes": nodes, "rules": merge::merge_rules(rules), "log": merge::merge_log(log)});
    print_line(if args.json { format!("{report:#}") } else { text::render_report(&report) })?;
    Ok(if topology.report_node_errors() > 0 { ExitStatus::Error } else { ExitStatus::Success })
}
