//! A server's replication state: its role, the link to its primary, and its replicas.

use anyhow::Result;
use redis::{FromRedisValue, Value, cmd};

use super::identity::Role;
use super::node::{Info, Node, parse_subfields};
use super::transport::Address;

/// The contents of `INFO replication`.
pub struct Replication {
    pub role: Role,
    /// `master_replid`, which a primary shares with its synchronized replicas.
    pub id: Option<String>,
    pub primary_address: Option<Address>,
    pub replicas: Vec<Replica>,
    /// How many of `connected_slaves` have no line of their own.
    pub unlisted_replica_count: usize,
    /// It is receiving or loading a full synchronization, and has yet to adopt its primary's id.
    pub is_syncing: bool,
    is_link_up: Option<bool>,
}

pub struct Replica {
    /// `None` if it announces no port, as a backup or migration program does.
    pub address: Option<Address>,
    /// The primary has sent it the whole initial synchronization.
    pub is_online: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyncState {
    Primary,
    LinkUp,
    /// The replica may have old data, or none.
    LinkDown,
    /// It is a replica, and no command reports the state of its link.
    LinkUnknown,
    /// No command reports its role.
    RoleUnknown,
}

impl Replication {
    /// `None` if `INFO` is denied or renamed, or reports no role.
    pub fn query(node: &mut Node) -> Result<Option<Self>> {
        Ok(node.get_info("replication")?.as_ref().and_then(Self::from_info))
    }

    fn from_info(info: &Info) -> Option<Self> {
        let lines = (0..).map_while(|index| info.get(&format!("slave{index}")));
        let lines: Vec<_> = lines.map(|line| parse_subfields(line)).collect();
        let replicas = lines
            .iter()
            // During a dual-channel synchronization, Valkey lists the replica a second time.
            .filter(|fields| fields.get("type").is_none_or(|channel| channel != "rdb-channel"))
            .map(|fields| Replica {
                address: parse_address(fields, "ip", "port"),
                is_online: fields.get("state").is_some_and(|state| state == "online"),
            });
        let connected_replica_count =
            info.get("connected_slaves").and_then(|count| count.parse().ok());
        Some(Self {
            role: Role::parse(info.get("role")?)?,
            id: info.get("master_replid").cloned(),
            primary_address: parse_address(info, "master_host", "master_port"),
            replicas: replicas.collect(),
            unlisted_replica_count: connected_replica_count
                .unwrap_or(0_usize)
                .saturating_sub(lines.len()),
            is_syncing: info.get("master_sync_in_progress").is_some_and(|flag| flag == "1"),
            is_link_up: info.get("master_link_status").map(|status| status == "up"),
        })
    }
}

fn parse_address(fields: &Info, host_field: &str, port_field: &str) -> Option<Address> {
    let port = fields.get(port_field)?.parse().ok().filter(|&port| port != 0)?;
    Some(Address::Tcp { host: fields.get(host_field)?.clone(), port })
}

impl SyncState {
    /// Uses `INFO`, else `ROLE`, else the role from `HELLO`.
    pub fn query(node: &mut Node) -> Result<Self> {
        let (role, is_link_up) = match Replication::query(node)? {
            Some(replication) => (Some(replication.role), replication.is_link_up),
            None => {
                // A replica replies with its role, host, port, link state and offset.
                let reply =
                    node.run_optional_query::<Vec<Value>>(&cmd("ROLE"))?.unwrap_or_default();
                let get_text = |index| String::from_redis_value_ref(reply.get(index)?).ok();
                let role = get_text(0).and_then(|role| Role::parse(&role)).or(node.identity.role);
                (role, get_text(3).map(|state| state == "connected"))
            }
        };
        Ok(match (role, is_link_up) {
            (Some(Role::Primary), _) => Self::Primary,
            (Some(Role::Replica), Some(true)) => Self::LinkUp,
            (Some(Role::Replica), Some(false)) => Self::LinkDown,
            (Some(Role::Replica), None) => Self::LinkUnknown,
            (None, _) => Self::RoleUnknown,
        })
    }
}
