//! The `apply` command.
//!
//! Shards are independent, so an error on one node does not block the others: a harmful rule can be
//! removed while a node is down. A second run changes only the nodes that differ.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use safestr_core::policy::Policy;

use crate::deadlines::Target;
use crate::guard::{GuardOptions, Preview};
use crate::output::{ExitStatus, format_quantity, print_line, print_warning};
use crate::rules::policy_diff::{format_diff, may_widen_sweep};
use crate::rules::{connect_nodes, file, module};
use crate::server::identity::Role;
use crate::server::login;
use crate::server::node::Node;
use crate::server::topology::Topology;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// The rules that every node should have, in place of all that it has
    file: PathBuf,
    /// A primary, or any node of a cluster
    url: String,
    /// Also save the rules on each node, in its policy-file or else its config file
    #[arg(long)]
    save: bool,
    /// Accept a file with no rules, which removes them all
    #[arg(long)]
    allow_empty: bool,
    /// How long replicas may take to follow their primary
    #[arg(long, value_name = "SECONDS", default_value_t = 5)]
    wait: u32,
    #[command(flatten)]
    guard: GuardOptions,
    #[command(flatten)]
    connection: login::Options,
}

pub fn run_apply(args: &Args) -> Result<ExitStatus> {
    let expected = file::read_policy(&args.file)?;
    if expected.rules().len() == 0 && !args.allow_empty {
        bail!("{} has no rules: to remove every rule, add --allow-empty", args.file.display());
    }
    let mut topology = connect_primary_url(args)?;
    let old_policies = match expected.summary().has_sweep_rule {
        true => list_differing_policies(&mut topology, &expected),
        false => Vec::new(),
    };
    if old_policies.is_empty() {
        return apply_to_nodes(args, &expected, topology);
    }
    let target = Target::new(&args.url, None, &args.connection)?;
    target.run_interruptibly(|| {
        let is_sweep_wider =
            old_policies.iter().any(|old_policy| may_widen_sweep(old_policy, &expected));
        check_sweep(&target, &expected, &args.guard, is_sweep_wider)?;
        // A server may have closed idle connections during the preview.
        let topology = connect_primary_url(args)?;
        target.interrupt.fail_if_interrupted()?;
        apply_to_nodes(args, &expected, topology)
    })
}

fn connect_primary_url(args: &Args) -> Result<Topology> {
    let topology = connect_nodes(&args.url, &args.connection)?;
    if let Some(primary) = &topology.external_primary {
        bail!("that server is a replica: give the address of its primary, {primary}");
    }
    Ok(topology)
}

/// The policies of the primaries that would load `expected`, and so start its sweeps.
fn list_differing_policies(topology: &mut Topology, expected: &Policy) -> Vec<Policy> {
    let primaries = topology.members.iter_mut().filter(|member| member.role == Role::Primary);
    let policies = primaries.filter_map(|member| member.run_operation(module::get_policy));
    policies.filter(|policy| !format_diff(policy, expected).is_empty()).collect()
}

/// Unless `is_sweep_wider`, the sweep is the one that each restart runs anyway. It then needs no preview,
/// so that a harmful rule can be removed while a shard is down.
fn check_sweep(
    target: &Target,
    policy: &Policy,
    guard: &GuardOptions,
    is_sweep_wider: bool,
) -> Result<()> {
    let error = match Preview::query(target, policy, None) {
        Ok(preview) => {
            if preview.count_changes() > 0 {
                print_line(preview.format_text())?;
            }
            preview.check_kept_shapes(guard)?;
            guard.check_change_count(preview.count_changes())?;
            if preview.has_every_database() {
                return Ok(());
            }
            anyhow!("SELECT is denied or has no effect")
        }
        Err(error) => error,
    };
    target.interrupt.fail_if_interrupted()?;
    if guard.max_changes.is_some() {
        bail!(
            "nothing was changed: --max-changes needs the sweep's preview, which failed: {error:#}"
        );
    } else if is_sweep_wider && !guard.force {
        bail!(
            "nothing was changed: the sweep's preview failed (--force continues without it): {error:#}"
        );
    }
    print_warning(format!("the sweep starts without a preview: {error:#}"));
    Ok(())
}

fn apply_to_nodes(args: &Args, expected: &Policy, mut topology: Topology) -> Result<ExitStatus> {
    // Output is deferred, so that a closed pipe cannot abort a partial rollout.
    let mut lines = Vec::new();
    for member in topology.members.iter_mut().filter(|member| member.role == Role::Primary) {
        let diff = member.run_operation(|node| load_policy_if_different(node, expected));
        if let Some(diff) = diff.filter(|diff| !diff.is_empty()) {
            lines.push(format!("{}: changed{diff}", member.address));
        }
    }
    let deadline = Instant::now() + Duration::from_secs(args.wait.into());
    for member in &mut topology.members {
        let role = member.role;
        member.run_operation(|node| confirm_policy(node, role, expected, deadline));
        if args.save {
            member.run_operation(module::save_policy);
        }
    }

    let node_count = topology.members.len();
    lines.iter().try_for_each(print_line)?;
    match topology.report_node_errors() {
        0 => {}
        _ if node_count == 1 => return Ok(ExitStatus::Error),
        error_count => bail!("failed on {error_count} of {node_count} nodes"),
    }
    let state = if args.save { "in force and saved" } else { "in force" };
    let rules = format_quantity(expected.rules().len() as u64, "rule");
    print_line(format!("{rules} {state} on {}", format_quantity(node_count as u64, "node")))?;
    Ok(ExitStatus::Success)
}

/// Reloading identical rules would restart their sweeps.
fn load_policy_if_different(node: &mut Node, expected: &Policy) -> Result<String> {
    let diff = format_diff(&module::get_policy(node)?, expected);
    if !diff.is_empty() {
        // Such a node would reply OK and change nothing.
        if module::follows_primary(node)? {
            bail!("the node takes its rules from its primary: set them there");
        }
        module::load_policy(node, expected)?;
    }
    Ok(diff)
}

fn confirm_policy(node: &mut Node, role: Role, expected: &Policy, deadline: Instant) -> Result<()> {
    loop {
        let diff = format_diff(&module::get_policy(node)?, expected);
        if diff.is_empty() {
            return Ok(());
        }
        if role == Role::Replica && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
            continue;
        }
        let cause = match (module::follows_primary(node)?, role) {
            (true, _) => ", as it still has those that its primary last sent",
            (false, Role::Replica) => ", as it does not follow its primary's (see --node-only)",
            (false, Role::Primary) => "",
        };
        bail!("its rules differ from the file{cause}{diff}");
    }
}
