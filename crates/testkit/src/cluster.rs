//! Cluster setup.

use crate::{Server, ServerBuilder, wait_until};

const SLOT_COUNT: usize = 16_384;

/// The first `shard_count` nodes share the slots evenly, and the others are empty primaries.
pub fn start_cluster<const N: usize>(
    builders: [ServerBuilder; N],
    shard_count: usize,
) -> [Server; N] {
    let nodes = builders.map(|builder| builder.with_config("cluster-enabled yes").start());
    join_cluster(&nodes, &nodes.each_ref().map(|node| node.port), shard_count);
    nodes
}

/// `ports` are those from which the nodes derive their cluster bus ports.
pub fn join_cluster(nodes: &[Server], ports: &[u16], shard_count: usize) {
    for (index, mut client) in nodes.iter().map(Server::connect).enumerate() {
        client.assert_replies(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        if index < shard_count {
            let slots = index * SLOT_COUNT / shard_count..(index + 1) * SLOT_COUNT / shard_count;
            let slots: Vec<_> = slots.map(|slot| slot.to_string()).collect();
            client.assert_replies(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        }
        for port in &ports[..index] {
            client.assert_replies(&format!("CLUSTER MEET 127.0.0.1 {port}"));
        }
    }
    for node in nodes {
        nodes.iter().for_each(|peer| wait_until_node_listed(node, &peer.get_cluster_node_id()));
        wait_until_cluster_is_up(node);
    }
}

pub fn wait_until_cluster_is_up(node: &Server) {
    let mut client = node.connect();
    wait_until("the cluster is up", || {
        let info = client.run_command("CLUSTER INFO").to_text();
        info.contains("state:ok") && info.contains(&format!("slots_assigned:{SLOT_COUNT}"))
    });
}

/// Waits until `CLUSTER NODES` on `node` contains `text`.
pub fn wait_until_node_listed(node: &Server, text: &str) {
    let mut client = node.connect();
    wait_until(&format!("CLUSTER NODES contains {text}"), || {
        client.run_command("CLUSTER NODES").to_text().contains(text)
    });
}
