//! Reads the status of one node.

use anyhow::{Context, Result};
use redis::{Value, cmd};
use serde_json::{Map, Value as Json};

use crate::output::decode_utf8;
use crate::server::identity::Role;
use crate::server::node::{Info, Node};
use crate::server::replication::SyncState;

/// An entry of `SAFE.POLICY LIST` or `SAFE.LOG`.
pub type Entry = Map<String, Json>;

type ReplyFields = Vec<(String, Value)>;

/// The fields after `server` are empty without the module.
#[derive(Default)]
pub struct NodeStatus {
    pub role: Option<Role>,
    pub server: Option<String>,
    pub module_version: Option<String>,
    pub policy_digest: Option<String>,
    pub is_policy_saved: Option<bool>,
    /// The keys that a running sweep has scanned, and their total.
    pub sweep: Option<(u64, u64)>,
    pub rules: Vec<Entry>,
    pub log: Vec<Entry>,
}

pub fn query_node(node: &mut Node) -> Result<NodeStatus> {
    let redis_version = node.get_info_field("server", "redis_version")?;
    let valkey_label =
        node.identity.valkey_version.as_ref().map(|version| format!("Valkey {version}"));
    let server = valkey_label.or(redis_version.map(|version| format!("Redis {version}")));
    let role = match SyncState::query(node)? {
        SyncState::RoleUnknown => None,
        SyncState::Primary => Some(Role::Primary),
        _ => Some(Role::Replica),
    };
    let status = NodeStatus { role, server, ..NodeStatus::default() };
    let rules = match node.try_query::<Vec<ReplyFields>>(cmd("SAFE.POLICY").arg("LIST"))? {
        Err(error) if error.is_unknown_command() => return Ok(status),
        reply => reply.map_err(|error| error.into_error("SAFE.POLICY LIST"))?,
    };
    let log: Vec<ReplyFields> = node.run_query(cmd("SAFE.LOG").arg(u32::MAX))?;
    let mut info = node.get_info("safestr")?.context("INFO is not available: allow INFO")?;
    let is_sweeping = get_number(&info, "sweep_running") == Some(1);
    let progress = get_number(&info, "sweep_scanned").zip(get_number(&info, "sweep_total"));
    Ok(NodeStatus {
        module_version: query_module_version(node)?,
        is_policy_saved: get_number(&info, "policy_saved").map(|flag| flag == 1),
        sweep: progress.filter(|_| is_sweeping),
        policy_digest: info.remove("safestr_policy_digest"),
        rules: rules.into_iter().map(convert_entry).collect(),
        log: log.into_iter().map(convert_entry).collect(),
        ..status
    })
}

fn get_number(info: &Info, name: &str) -> Option<u64> {
    info.get(&format!("safestr_{name}"))?.parse().ok()
}

/// The server reports version 1.2.3 as 10203.
fn query_module_version(node: &mut Node) -> Result<Option<String>> {
    let text: String = node.run_query(cmd("INFO").arg("modules"))?;
    let fields = text.lines().find_map(|line| line.strip_prefix("module:name=safestr,ver="));
    let number = fields.and_then(|fields| fields.split(',').next()?.parse::<u32>().ok());
    Ok(number.map(|number| format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100)))
}

fn convert_entry(fields: ReplyFields) -> Entry {
    let convert_value = |value| match value {
        Value::Int(number) => number.into(),
        Value::BulkString(bytes) => decode_utf8(&bytes).into(),
        _ => Json::Null,
    };
    fields.into_iter().map(|(name, value)| (name, convert_value(value))).collect()
}
