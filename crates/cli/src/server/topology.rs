//! Node discovery for every command: the server in the URL, and the nodes that this server lists.
//!
//! An address does not identify a node: behind a load balancer or NAT, two addresses can lead to
//! one node, and one address to several. So the first connection is kept for the node that
//! answered it, and each further connection is checked against the node's id.
//!
//! The password goes to each node, so an address that only another node lists is never used.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::cluster::{ClusterNode, ClusterView, SLOT_COUNT};
use super::identity::Role;
use super::login::Login;
use super::node::Node;
use super::replication::{Replica, Replication};
use super::sentinel::MonitoredReplica;
use super::transport::Address;
use crate::output::{format_quantity, print_warning};

/// Which nodes a command needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DiscoveryScope {
    /// Only the server in the URL.
    SingleNode,
    /// One node for each shard: the server in the URL for its own, and the primary of each other.
    Shards,
    /// Every node of a cluster, or else the server in the URL and its direct replicas.
    AllNodes,
}

impl DiscoveryScope {
    /// `--node-only` reduces any scope to the server in the URL.
    pub fn apply_node_only(self, is_node_only: bool) -> Self {
        if is_node_only { Self::SingleNode } else { self }
    }
}

pub struct Topology {
    /// The server in the URL comes first, except under [`DiscoveryScope::AllNodes`] in a cluster, where the
    /// order is by role and then by address.
    pub members: Vec<Member>,
    /// Set under [`DiscoveryScope::AllNodes`] if the server in the URL is a replica outside a cluster. Its
    /// primary is no member.
    pub external_primary: Option<Address>,
}

pub struct Member {
    /// Names the node in output. In a cluster it is the announced address, because the URL's may
    /// be a load balancer's.
    pub address: String,
    /// Under [`DiscoveryScope::SingleNode`], and outside a cluster under [`DiscoveryScope::Shards`], the one member
    /// counts as a primary.
    pub role: Role,
    /// In a cluster, the primary of its shard as the server in the URL lists it.
    pub shard_primary: Option<ClusterNode>,
    /// The first error on a node ends the work on it, but not on the others.
    pub node: Result<Node>,
}

impl Topology {
    /// Fails if the set of nodes cannot be determined. An error on one node is kept in its member.
    pub fn discover(login: &Login, scope: DiscoveryScope) -> Result<Self> {
        let Some(sentinels) = &login.sentinels else {
            return Self::connect_members(login, scope).with_context(|| login.address.to_string());
        };
        let mut topology =
            Self::discover(&login.with_address(sentinels.find_primary(login)?), scope)?;
        if scope == DiscoveryScope::AllNodes {
            sentinels
                .list_replicas(login)?
                .iter()
                .for_each(|replica| topology.add_missing_replica(replica));
        }
        Ok(topology)
    }

    /// A primary lists only its connected replicas. One that is down may have other rules, or a journal.
    fn add_missing_replica(&mut self, replica: &MonitoredReplica) {
        let is_replica = |member: &Member| {
            let run_id = member.node.as_ref().ok().and_then(|node| node.identity.run_id.as_ref());
            member.address == replica.address.to_string()
                || (run_id.is_some() && run_id == replica.run_id.as_ref())
        };
        if !self.members.iter().any(is_replica) {
            let error = anyhow!(
                "Sentinel lists this replica, but it is not connected to the primary: start it, or if it \
                 was removed permanently, run SENTINEL RESET on each Sentinel"
            );
            self.members.push(Member::new(&replica.address, Role::Replica, Err(error)));
        }
    }

    fn connect_members(login: &Login, scope: DiscoveryScope) -> Result<Self> {
        let mut seed = Node::connect(login)?;
        let view = match ClusterView::query(&mut seed) {
            Err(_) if scope == DiscoveryScope::SingleNode => None,
            view => view?,
        };
        if let Some(view) = view {
            let members = connect_cluster(login, seed, &view, scope)?;
            return Ok(Self { members, external_primary: None });
        }
        if scope != DiscoveryScope::SingleNode {
            verify_single_dataset(login, &mut seed, scope)?;
        }
        if scope == DiscoveryScope::AllNodes {
            return connect_replicas(login, seed);
        }
        let members = vec![Member::new(&login.address, Role::Primary, Ok(seed))];
        Ok(Self { members, external_primary: None })
    }

    /// Prints a line for each member that has an error, and returns their number.
    pub fn report_node_errors(&self) -> usize {
        let mut error_count = 0;
        for member in &self.members {
            if let Err(error) = &member.node {
                print_warning(format!("{}: {error:#}", member.address));
                error_count += 1;
            }
        }
        error_count
    }
}

impl Member {
    fn new(address: &Address, role: Role, node: Result<Node>) -> Self {
        Self { address: address.to_string(), role, shard_primary: None, node }
    }

    /// `None` if the node has an error, from `operation` or from before.
    pub fn run_operation<T>(
        &mut self,
        operation: impl FnOnce(&mut Node) -> Result<T>,
    ) -> Option<T> {
        operation(self.node.as_mut().ok()?).map_err(|error| self.node = Err(error)).ok()
    }
}

/// `view` is that of `seed`, the connection to the URL's address.
fn connect_cluster(
    login: &Login,
    seed: Node,
    view: &ClusterView,
    scope: DiscoveryScope,
) -> Result<Vec<Member>> {
    let create_member = |listed_node: &ClusterNode, node| {
        let address = listed_node.addresses.first().unwrap_or(&login.address);
        let primary_id = listed_node.primary_id.as_ref().unwrap_or(&listed_node.id);
        let shard_primary = view.find_node(primary_id).cloned();
        Member { shard_primary, ..Member::new(address, listed_node.get_role(), node) }
    };
    let seed_member = create_member(view.get_own_node(), Ok(seed));
    let other_nodes: Vec<_> = match scope {
        DiscoveryScope::SingleNode => {
            return Ok(vec![Member { role: Role::Primary, ..seed_member }]);
        }
        DiscoveryScope::Shards => {
            let slot_count = view.count_assigned_slots();
            ensure!(
                slot_count >= SLOT_COUNT,
                "CLUSTER NODES assigns only {slot_count} of {SLOT_COUNT} slots, so a shard may be \
                 missing: repair the cluster, or use --node-only"
            );
            let seed_primary = view.get_shard_primary()?;
            // A running primary without slots may be importing keys.
            let may_have_keys = |node: &&ClusterNode| {
                node.get_role() == Role::Primary && !(node.slots.is_empty() && node.has_failed)
            };
            view.nodes.iter().filter(may_have_keys).filter(|node| *node != seed_primary).collect()
        }
        DiscoveryScope::AllNodes => {
            view.nodes.iter().filter(|node| *node != view.get_own_node()).collect()
        }
    };

    let mut members = vec![seed_member];
    let mut unlisted_nodes = BTreeMap::new();
    for listed_node in other_nodes {
        let node = connect_cluster_node(login, listed_node).map(|(node, node_view)| {
            let nodes_by_id = node_view.nodes.into_iter().map(|node| (node.id.clone(), node));
            unlisted_nodes.extend(nodes_by_id.filter(|(id, _)| view.find_node(id).is_none()));
            node
        });
        members.push(create_member(listed_node, node));
    }
    if scope == DiscoveryScope::AllNodes {
        for (id, unlisted_node) in &unlisted_nodes {
            let error = anyhow!(
                "other nodes list this node ({id}), but the server in the URL does not: give the \
                 URL of a node that lists it, or remove it everywhere with CLUSTER FORGET"
            );
            members.push(create_member(unlisted_node, Err(error)));
        }
        members.sort_by_key(|member| (member.role, member.address.clone()));
    }
    Ok(members)
}

/// Uses the first address of `listed_node` at which the node with its id answers. A host name may
/// resolve only inside the cluster's network, or be shared by all nodes.
fn connect_cluster_node(login: &Login, listed_node: &ClusterNode) -> Result<(Node, ClusterView)> {
    let connect_address = |address: &Address| {
        let mut node = Node::connect(&login.with_address(address.clone()))?;
        let view = ClusterView::query(&mut node)?.context("the server is not in a cluster")?;
        let (actual_id, expected_id) = (&view.get_own_node().id, &listed_node.id);
        ensure!(
            actual_id == expected_id,
            "node {expected_id} announces this address, but node {actual_id} answers there"
        );
        Ok((node, view))
    };
    let (first_address, other_addresses) =
        listed_node.addresses.split_first().context("the node announces no address")?;
    other_addresses.iter().fold(connect_address(first_address), |result, address| {
        result.or_else(|first_error| {
            connect_address(address).with_context(|| format!("{first_error:#}; {address}"))
        })
    })
}

/// Outside a cluster, no server lists the other backends of a load balancer. A second connection
/// to the URL's address detects one that rotates: it must reach a server that `seed` covers.
fn verify_single_dataset(login: &Login, seed: &mut Node, scope: DiscoveryScope) -> Result<()> {
    let Ok(mut second_node) = Node::connect(login) else { return Ok(()) };
    if second_node.identity.run_id == seed.identity.run_id {
        return Ok(());
    }
    let Some((first_replication, second_replication)) =
        Replication::query(seed)?.zip(Replication::query(&mut second_node)?)
    else {
        return Ok(());
    };
    ensure!(
        first_replication.id == second_replication.id
            && (scope == DiscoveryScope::Shards || first_replication.role == Role::Primary),
        "two connections to this address reached servers with different run_ids, as behind a load \
         balancer: give the address of the primary itself"
    );
    Ok(())
}

fn connect_replicas(login: &Login, mut seed: Node) -> Result<Topology> {
    let replication = Replication::query(&mut seed)?.context(
        "INFO replication, which lists its replicas, is not available: allow INFO, or use \
         --node-only",
    )?;
    let (url_address, mut run_ids) = (&login.address, HashSet::new());
    let mut members = vec![Member::new(url_address, replication.role, Ok(seed))];
    for replica in &replication.replicas {
        let Some(address) = &replica.address else {
            print_warning(format!(
                "{url_address}: a replica that announces no port is not checked"
            ));
            continue;
        };
        let node = Node::connect(&login.with_address(address.clone()));
        let mut member = Member::new(address, Role::Replica, node);
        member.run_operation(|node| verify_replica(node, replica, &replication, &mut run_ids));
        members.push(member);
    }
    if replication.unlisted_replica_count > 0 {
        let replicas = format_quantity(replication.unlisted_replica_count as u64, "replica");
        let error = anyhow!("INFO replication omits the address of {replicas}: use --node-only");
        members.push(Member::new(url_address, Role::Replica, Err(error)));
    }
    Ok(Topology { members, external_primary: replication.primary_address })
}

/// Checks that `node` is the replica that `upstream` lists. A primary lists no ids, so `node` must
/// share its replication id, and differ from the replicas in `run_ids`.
fn verify_replica(
    node: &mut Node,
    replica: &Replica,
    upstream: &Replication,
    run_ids: &mut HashSet<String>,
) -> Result<()> {
    let replication = Replication::query(node)?
        .context("INFO replication, which identifies the replica, is not available: allow INFO")?;
    let actual_server = if replication.role == Role::Primary {
        Some("a primary")
    } else if replica.is_online && !replication.is_syncing && replication.id != upstream.id {
        Some("a server with another master_replid")
    } else if node.identity.run_id.clone().is_some_and(|run_id| !run_ids.insert(run_id)) {
        Some("another of the listed replicas")
    } else {
        None
    };
    if let Some(actual_server) = actual_server {
        bail!(
            "a replica announces this address, but {actual_server} answers there: correct its \
             replica-announce-ip and replica-announce-port"
        );
    }
    if let Some(address) = replica.address.as_ref().filter(|_| !replication.replicas.is_empty()) {
        print_warning(format!("{address}: its own replicas are not checked"));
    }
    Ok(())
}
