//! Reads the metadata of live servers that the audit needs, other than their keys.

use anyhow::Result;
use redis::cmd;
use safestr_core::audit::{Options, ServerInfo};
use safestr_core::policy::observation::{Behavior, Observation};
use safestr_core::types::KeyType;

use super::notes::{Note, Notes};
use super::shard::Shard;
use crate::server::node::{Info, Node};

/// Sets `server`, `is_replica`, `has_module` and the observations.
pub fn read_server_metadata(
    options: &mut Options,
    shards: &mut [Shard],
    notes: &mut Notes,
) -> Result<()> {
    let mut infos = Vec::new();
    for shard in shards {
        infos.push(shard.run_with_address_context(|shard| {
            read_observations(options, &mut shard.node)?;
            read_server_info(&mut shard.node)
        })?);
    }
    options.server = infos.into_iter().reduce(ServerInfo::merge_shard).unwrap_or_default();
    options.is_replica =
        notes.contains(&Note::ReplicaIdleTimes) || notes.contains(&Note::RoleUnknown);
    notes.extend(options.has_unread_observations.then_some(Note::NoObservations));
    Ok(())
}

fn read_server_info(node: &mut Node) -> Result<ServerInfo> {
    let mut fields = Info::new();
    for section in ["memory", "server"] {
        fields.extend(node.get_info(section)?.unwrap_or_default());
    }
    Ok(ServerInfo::from_fields(|name| fields.get(name).cloned()))
}

/// `INFO` is read first, so that a user needs `SAFE.LOG` only if there are observations.
fn read_observations(options: &mut Options, node: &mut Node) -> Result<()> {
    if let Some(info) = node.get_info("safestr")? {
        options.has_module |= info.contains_key("safestr_policy_digest");
        if info.get("safestr_observations").is_none_or(|count| count == "0") {
            return Ok(());
        }
    }
    type Entry = std::collections::HashMap<String, redis::Value>;
    match node.try_query::<Vec<Entry>>(cmd("SAFE.LOG").arg("OBSERVATIONS"))? {
        Ok(entries) => {
            options.has_module = true;
            for entry in entries {
                let observation = parse_observation(|name| entry.get(name));
                options.has_unread_observations |= observation.is_none();
                options.observations.extend(observation);
            }
        }
        Err(error) if error.is_transient() => return Err(error.into_error("SAFE.LOG")),
        // Any other error is from a server without the module, or with release 0.2.0.
        Err(error) => options.has_unread_observations |= error.code() == "NOPERM",
    }
    Ok(())
}

fn parse_observation<'a>(
    get_field: impl Fn(&str) -> Option<&'a redis::Value>,
) -> Option<Observation> {
    let get_bytes = |name| redis::from_redis_value_ref::<Vec<u8>>(get_field(name)?).ok();
    let get_integer = |name| redis::from_redis_value_ref::<i64>(get_field(name)?).ok();
    let (behavior, key_type) = (get_bytes("behavior")?, get_bytes("type")?);
    Some(Observation {
        behavior: Behavior::ALL
            .into_iter()
            .find(|candidate| candidate.name().as_bytes() == behavior)?,
        db: get_integer("db")?.try_into().ok()?,
        key_type: KeyType::ALL
            .into_iter()
            .find(|candidate| candidate.name().as_bytes() == key_type)?,
        key: get_bytes("key")?.into(),
        count: get_integer("count")?.try_into().ok()?,
    })
}
