//! Reads, sets and saves the rules of one node that has the module.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::{Value, cmd};
use safestr_core::policy::Policy;

use crate::server::node::{ErrorReply, Node};

pub fn get_policy(node: &mut Node) -> Result<Policy> {
    try_get_policy(node)?.map_err(|error| match error.is_unknown_command() {
        true => anyhow!("the safestr module is not loaded"),
        false => error.into_error("SAFE.POLICY LIST"),
    })
}

/// Returns an error reply to the caller, which may continue without the rules.
pub fn try_get_policy(node: &mut Node) -> Result<Result<Policy, ErrorReply>> {
    let entries = match node.try_query::<Vec<_>>(cmd("SAFE.POLICY").arg("LIST"))? {
        Ok(entries) => entries,
        Err(error) => return Ok(Err(error)),
    };
    let lines: Vec<_> = entries.iter().map(format_list_entry).collect();
    let policy = Policy::from_text(&lines.join(&b'\n'));
    policy.map(Ok).context("the node has a rule that this version of the tool cannot parse")
}

/// Converts an entry of `SAFE.POLICY LIST` to a line of policy text.
fn format_list_entry(rule: &HashMap<String, Value>) -> Vec<u8> {
    let get_value = |name: &str| match rule.get(name)? {
        Value::BulkString(bytes) => Some(bytes.clone()),
        Value::Int(number) => Some(number.to_string().into_bytes()),
        _ => None,
    };
    let mut tokens: Vec<_> = ["pattern", "mode"].into_iter().filter_map(get_value).collect();
    for option in ["ttl", "max", "type", "grace", "db"] {
        tokens.extend(get_value(option).into_iter().flat_map(|value| [option.into(), value]));
    }
    let flags = ["renew", "sweep"].into_iter();
    tokens.extend(flags.filter(|&name| rule.get(name) == Some(&Value::Int(1))).map(Vec::from));
    tokens.join(&b' ')
}

pub fn load_policy(node: &mut Node, policy: &Policy) -> Result<()> {
    node.run_query(cmd("SAFE.POLICY").arg("LOAD").arg(policy.render_text()))
}

pub fn follows_primary(node: &mut Node) -> Result<bool> {
    Ok(node
        .get_info_field("safestr", "safestr_policy_from")?
        .is_some_and(|policy_source| policy_source == "primary"))
}

/// `None` for release 0.2.0 and earlier, which do not report it.
pub fn is_policy_saved(node: &mut Node) -> Result<Option<bool>> {
    Ok(node.get_info_field("safestr", "safestr_policy_saved")?.map(|flag| flag == "1"))
}

/// Skips a node that has already saved its rules, so its `policy-file` may be read-only.
pub fn save_policy(node: &mut Node) -> Result<()> {
    const ERROR_CONTEXT: &str = "the rules are in force but not saved";
    match is_policy_saved(node)? {
        Some(true) => return Ok(()),
        Some(false) => {}
        None => bail!(
            "{ERROR_CONTEXT}: INFO has no safestr_policy_saved, so it is unknown whether CONFIG \
             REWRITE would keep the server from starting. Allow INFO, or upgrade the module"
        ),
    }
    let file_flag = node.get_info_field("safestr", "safestr_policy_file")?;
    let target = file_flag.is_none_or(|flag| flag != "1").then_some("CONFIG");
    node.run_query::<()>(cmd("SAFE.POLICY").arg("SAVE").arg(target)).context(ERROR_CONTEXT)?;
    ensure!(
        is_policy_saved(node)? == Some(true),
        "{ERROR_CONTEXT}: the policy-file was written, but the server's configuration would not \
         load it at a restart"
    );
    Ok(())
}
