//! The nodes of a cluster, as one of them lists them in `CLUSTER NODES`.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail};
use crc::{CRC_16_XMODEM, Crc, Table};
use redis::cmd;

use super::identity::{Mode, Role};
use super::node::{Batch, Node};
use super::transport::Address;

pub const SLOT_COUNT: usize = 16_384;
/// How many key names [`is_cluster_node`] looks up. They hash to slots all over the range.
const PROBE_KEY_COUNT: usize = 64;

/// One node's view of its cluster.
pub struct ClusterView {
    pub nodes: Vec<ClusterNode>,
    myself_index: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterNode {
    pub id: String,
    /// The id of the node that it replicates.
    pub primary_id: Option<String>,
    /// The cluster has agreed that it is down.
    pub has_failed: bool,
    /// The config epoch, which increases when the node takes over a slot.
    pub epoch: String,
    /// As the server writes them: `0-5460`, or `[93->-id]` for a slot that is being moved.
    pub slots: Vec<String>,
    /// Its announced host name and its IP address, in that order, as far as it has them.
    pub addresses: Vec<Address>,
}

impl ClusterView {
    /// `None` for a server that is not in a cluster.
    pub fn query(node: &mut Node) -> Result<Option<Self>> {
        match node.try_query::<String>(cmd("CLUSTER").arg("NODES"))? {
            Ok(text) => {
                Self::parse(&text).context("its reply to CLUSTER NODES is malformed").map(Some)
            }
            Err(error) if is_cluster_node(node)? => bail!(
                "the server is in a cluster, but CLUSTER NODES failed ({error}): allow CLUSTER NODES, \
                 or use --node-only"
            ),
            Err(_) => Ok(None),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut nodes, mut myself_index) = (Vec::new(), None);
        for line in text.lines() {
            let fields: Vec<_> = line.split(' ').collect();
            let [id, address, flags, primary_id, _, _, epoch, _, slots @ ..] = &fields[..] else {
                return None;
            };
            let has_flag = |expected| flags.split(',').any(|flag| flag == expected);
            // A `handshake` node has not joined yet, and a `noaddr` one is the stale entry of a
            // replaced node.
            if has_flag("handshake") || (has_flag("noaddr") && slots.is_empty()) {
                continue;
            }
            if has_flag("myself") {
                myself_index = Some(nodes.len());
            }
            // The address is `ip:port@bus-port[,hostname]`.
            let (ip, port) = address.split(['@', ',']).next()?.rsplit_once(':')?;
            let port = port.parse().ok()?;
            let hosts = address.split(',').nth(1).into_iter().chain([ip]);
            nodes.push(ClusterNode {
                id: id.to_string(),
                primary_id: (*primary_id != "-").then(|| primary_id.to_string()),
                has_failed: has_flag("fail"),
                epoch: epoch.to_string(),
                slots: slots.iter().map(|slots| slots.to_string()).collect(),
                addresses: hosts
                    .filter(|host| !host.is_empty())
                    .map(|host| Address::Tcp { host: host.into(), port })
                    .collect(),
            });
        }
        Some(Self { nodes, myself_index: myself_index? })
    }

    /// The node whose view this is.
    pub fn get_own_node(&self) -> &ClusterNode {
        &self.nodes[self.myself_index]
    }

    pub fn find_node(&self, id: &str) -> Option<&ClusterNode> {
        self.nodes.iter().find(|node| node.id == id)
    }

    /// The primary of the shard of the node whose view this is.
    pub fn get_shard_primary(&self) -> Result<&ClusterNode> {
        let own_node = self.get_own_node();
        let id = own_node.primary_id.as_ref().unwrap_or(&own_node.id);
        self.find_node(id).with_context(|| format!("CLUSTER NODES does not list its primary {id}"))
    }

    pub fn count_assigned_slots(&self) -> usize {
        self.nodes.iter().flat_map(ClusterNode::iter_slot_ranges).map(Iterator::count).sum()
    }
}

impl ClusterNode {
    pub fn get_role(&self) -> Role {
        if self.primary_id.is_some() { Role::Replica } else { Role::Primary }
    }

    pub fn iter_slot_ranges(&self) -> impl Iterator<Item = RangeInclusive<usize>> {
        self.slots.iter().filter_map(|range| {
            let (first_slot, last_slot) = range.split_once('-').unwrap_or((range, range));
            Some(first_slot.parse::<u16>().ok()?.into()..=last_slot.parse::<u16>().ok()?.into())
        })
    }

    pub fn is_moving_slots(&self) -> bool {
        self.slots.iter().any(|slots| slots.starts_with('['))
    }
}

static SLOT_CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);
/// The slot depends only on the text between the first braces, if there is any.
pub fn compute_slot(name: &[u8]) -> usize {
    let find_tag = || {
        let text_after_brace = &name[memchr::memchr(b'{', name)? + 1..];
        Some(&text_after_brace[..memchr::memchr(b'}', text_after_brace)?])
            .filter(|tag| !tag.is_empty())
    };
    usize::from(SLOT_CRC.checksum(find_tag().unwrap_or(name))) % SLOT_COUNT
}

/// If the server does not report its mode, a redirection shows that it has only some of the slots.
fn is_cluster_node(node: &mut Node) -> Result<bool> {
    if let Some(mode) = node.identity.mode {
        return Ok(mode == Mode::Cluster);
    }
    let mut batch = Batch::default();
    for index in 0..PROBE_KEY_COUNT {
        batch.add_command(&[b"TYPE", format!("safestr-probe-{index}").as_bytes()]);
    }
    node.send_batch(&batch)?;
    let mut has_redirection = false;
    for _ in 0..PROBE_KEY_COUNT {
        let reply = node.receive_reply::<()>()?;
        has_redirection |=
            reply.is_err_and(|error| matches!(error.code(), "MOVED" | "CLUSTERDOWN"));
    }
    Ok(has_redirection)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_nodes_of_a_cluster() {
        let view = ClusterView::parse(
            "a ::1:7000@17000,a.test master - 0 0 1 connected 0-5 9 [6-<-b]\n\
             b 127.0.0.1:7001@17001 myself,slave a 0 0 1 connected\n\
             c :0@0 master,fail,noaddr - 0 0 0 disconnected\n\
             d 127.0.0.1:7003@17003 handshake - 0 0 0 disconnected\n",
        )
        .unwrap();
        let [primary, replica] = &view.nodes[..] else { panic!("expected two nodes") };
        let addresses: Vec<_> = primary.addresses.iter().map(Address::to_string).collect();
        assert_eq!(addresses, ["a.test:7000", "::1:7000"]);
        assert!(primary.is_moving_slots() && replica.get_role() == Role::Replica);
        assert_eq!((view.get_own_node(), view.get_shard_primary().unwrap()), (replica, primary));
        assert_eq!(view.count_assigned_slots(), 7);
        assert!(ClusterView::parse("a b c").is_none());
    }
}
