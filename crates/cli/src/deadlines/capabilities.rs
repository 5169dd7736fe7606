//! Which commands a server has and allows, found by running each on a key that does not exist.

use anyhow::Result;
use redis::cmd;

use crate::server::node::Node;

const PROBE_KEY: &str = "safestr-probe-6f1c0b7e52d94a38";
const SCRIPT_BODY: &str = include_str!("set_deadlines.lua");

pub struct Capabilities {
    /// The SHA-1 of `set_deadlines.lua`, unless scripts are denied.
    pub script_hash: Option<Vec<u8>>,
    pub has_transactions: bool,
    pub has_expire: bool,
    /// `PEXPIREAT` takes `NX`.
    pub has_expire_nx: bool,
    pub has_expire_time: bool,
    pub has_persist: bool,
}

impl Capabilities {
    pub fn probe_node(node: &mut Node) -> Result<Self> {
        let has_expire = is_command_allowed(node, "PEXPIREAT", &["invalid"])?;
        let has_expire_nx = is_command_allowed(node, "PEXPIREAT", &["invalid", "NX"])?;
        let has_expire_time = is_command_allowed(node, "PEXPIRETIME", &[])?;
        let script = format!(
            "local has_expire_nx, has_expire_time = {has_expire_nx}, {has_expire_time}\n{SCRIPT_BODY}"
        );
        let script_hash = load_script(node, &script)?;
        Ok(Self {
            has_transactions: script_hash.is_none() && has_transactions(node)?,
            has_persist: is_command_allowed(node, "PERSIST", &[])?,
            script_hash,
            has_expire,
            has_expire_nx,
            has_expire_time,
        })
    }

    /// Whether a key that has a TTL can be changed without a race.
    pub fn has_compare_and_set(&self) -> bool {
        self.script_hash.is_some() || self.has_transactions
    }

    /// The commands that a sweep needs and the server denies.
    pub fn find_missing_sweep_commands(&self) -> Option<&'static str> {
        match self.has_expire {
            false => Some("PEXPIREAT"),
            true if self.has_expire_nx || self.has_compare_and_set() => None,
            true => Some(COMPARE_AND_SET_COMMANDS),
        }
    }

    /// The commands that an undo needs and the server denies.
    pub fn find_missing_undo_commands(&self) -> Option<&'static str> {
        let requirements =
            [(self.has_persist, "PERSIST"), (self.has_compare_and_set(), COMPARE_AND_SET_COMMANDS)];
        requirements
            .into_iter()
            .find(|(is_requirement_met, _)| !is_requirement_met)
            .map(|(_, commands)| commands)
    }
}

pub const COMPARE_AND_SET_COMMANDS: &str =
    "either SCRIPT LOAD and EVALSHA, or WATCH, MULTI and EXEC";

/// `arguments` follow the key. An invalid deadline or value among them keeps a write from running.
///
/// A server checks a command's name, arity and ACL first, so any other error, such as `MOVED` or
/// `OOM`, shows that the command is allowed.
pub fn is_command_allowed(node: &mut Node, name: &str, arguments: &[&str]) -> Result<bool> {
    let Err(error) = node.try_query::<()>(cmd(name).arg(PROBE_KEY).arg(arguments))? else {
        return Ok(true);
    };
    Ok(match error.code() {
        "NOPERM" => error.is_key_denied(),
        "ERR" => ["not an integer", "payload"].iter().any(|text| error.to_string().contains(text)),
        _ => true,
    })
}

fn load_script(node: &mut Node, script: &str) -> Result<Option<Vec<u8>>> {
    let hash: Option<Vec<u8>> = node.run_optional_query(cmd("SCRIPT").arg("LOAD").arg(script))?;
    let Some(hash) = hash else { return Ok(None) };
    Ok(node.run_optional_query::<()>(cmd("EVALSHA").arg(&hash).arg(0).arg(""))?.map(|()| hash))
}

fn has_transactions(node: &mut Node) -> Result<bool> {
    let is_watch_allowed = is_command_allowed(node, "WATCH", &[])?;
    let mut run_command =
        |name| node.run_optional_query::<()>(&cmd(name)).map(|reply| reply.is_some());
    if !is_watch_allowed || !run_command("MULTI")? {
        return Ok(false);
    }
    let is_exec_allowed = run_command("EXEC")?;
    if !is_exec_allowed {
        run_command("DISCARD")?;
    }
    Ok(is_exec_allowed)
}
