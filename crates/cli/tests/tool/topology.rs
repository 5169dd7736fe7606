//! Node discovery where an address does not identify a node.

use std::net::TcpListener;

use safestr_testkit::*;

use crate::harness::*;
use crate::proxy::{Deviation, forward_connections, start_load_balancer, start_proxy};

fn start_primaries<const N: usize>() -> [Server; N] {
    start_cluster([(); N].map(|()| ServerBuilder::with_rules("")), N)
}

fn run_with_rules(command: &str, rules: &str, url: &str) -> CliOutput {
    create_cli_command(&[command, TextFile::new(rules).path(), url]).run()
}

#[test]
fn every_cluster_node_is_reached_through_a_load_balancer() {
    let nodes = start_primaries::<3>();
    let balancer_url = start_load_balancer(&nodes.each_ref().map(|node| node.port));
    run_with_rules("apply", "a* audit", &balancer_url).assert_output(0, "…in force on 3 nodes", "");
    assert_eq!(nodes.each_ref().map(|node| node.connect().get_module_stat("rules")), [1, 1, 1]);

    for (node, key) in nodes.iter().zip(["b", "c", "a"]) {
        node.connect().assert_replies(&format!("SET {key} v"));
    }
    nodes[0].connect().assert_replies("SAFE.POLICY SET b* audit");
    let expected_diff = format!("…{}: differs\n  - b* audit…", nodes[0].get_address());
    for _ in &nodes {
        run_with_rules("diff", "a* audit", &balancer_url).assert_output(1, &expected_diff, "");
    }
    for _ in &nodes {
        assert_eq!(get_key_counts(&run_json_audit(&balancer_url, &[])), [3, 3]);
    }
}

#[test]
fn cluster_address_routed_to_another_node_is_an_error() {
    let nodes = start_primaries::<2>();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    forward_connections(listener, &[nodes[0].port]);
    nodes[1].connect().assert_replies(&format!("CONFIG SET cluster-announce-port {port}"));
    wait_until_node_listed(&nodes[0], &format!(":{port}@"));

    let [actual_id, expected_id] = nodes.each_ref().map(Server::get_cluster_node_id);
    let cause =
        format!("…node {expected_id} announces this address, but node {actual_id} answers…");
    run_with_rules("apply", "a* audit", &nodes[0].get_url()).assert_output(
        2,
        "…: changed…",
        &cause,
    );
    run_with_rules("diff", "a* audit", &nodes[0].get_url()).assert_output(
        2,
        "…: same\n  not saved…",
        &cause,
    );
    create_cli_command(&["audit", &nodes[0].get_url()]).run().assert_error(&cause);
}

#[test]
fn node_that_the_given_server_does_not_list_is_an_error() {
    let nodes = start_primaries::<3>();
    let remove_last_shard = |text: &str| {
        text.split_inclusive('\n').filter(|line| !line.contains("-16383")).collect::<String>()
    };
    let proxy_url = start_proxy(&nodes[0], &[Deviation::Edit("CLUSTER NODES", remove_last_shard)]);
    create_cli_command(&["audit", &proxy_url]).run().assert_error("only 10922 of 16384 slots");
    let cause = format!("safestr: {}: other nodes list this node…", nodes[2].get_address());
    run_with_rules("apply", "a* audit", &proxy_url).assert_output(2, "…changed…changed…", &cause);
}

#[test]
fn replica_audit_fails_during_a_slot_migration_to_an_empty_primary() {
    let mut nodes = start_cluster([(); 3].map(|()| ServerBuilder::without_module()), 1);
    let [source_id, _, target_id] = nodes.each_ref().map(Server::get_cluster_node_id);
    nodes[1].connect().assert_replies(&format!("CLUSTER REPLICATE {source_id}"));
    nodes[0].connect().assert_replies("SET b v");
    nodes[1].wait_until_synced_with(&nodes[0]);
    wait_until_node_listed(&nodes[0], "slave");
    assert_eq!(get_key_counts(&run_json_audit(&nodes[1].get_url(), &[])), [1, 1]);

    nodes[2].connect().assert_replies(&format!("CLUSTER SETSLOT 3300 IMPORTING {source_id}"));
    nodes[0].connect().assert_replies(&format!("CLUSTER SETSLOT 3300 MIGRATING {target_id}"));
    create_cli_command(&["audit", &nodes[1].get_url()]).run().assert_error("slots are moving");

    // After a failover, the old primary is listed as failed and without slots. It has no keys.
    nodes[0]
        .connect()
        .assert_replies("CLUSTER SETSLOT 3300 STABLE\nCONFIG SET cluster-node-timeout 500");
    nodes[2].kill();
    wait_until_node_listed(&nodes[0], "master,fail ");
    assert_eq!(get_key_counts(&run_json_audit(&nodes[0].get_url(), &[])), [1, 1]);
}

#[test]
fn announced_host_name_is_tried_before_the_ip_address() {
    let nodes = start_primaries::<2>();
    let mut client = nodes[1].connect();
    // A second loopback address replaces a host name, so that the test needs no DNS.
    let announce_command = "CONFIG SET cluster-announce-hostname 127.0.0.2";
    if get_server_version().redis_version < (7, 0) {
        client.assert_replies(&format!("{announce_command} => -ERR Unsupported CONFIG parameter…"));
        return;
    }
    client.assert_replies(announce_command).assert_replies("SET a v");
    wait_until_node_listed(&nodes[0], ",127.0.0.2");
    assert_eq!(
        get_key_counts(&run_json_audit(&nodes[0].get_url(), &[])),
        [1, 1],
        "only the IP address is reachable"
    );

    let port = find_free_port();
    forward_connections(TcpListener::bind(("127.0.0.2", port)).unwrap(), &[nodes[1].port]);
    client.assert_replies(&format!("CONFIG SET cluster-announce-port {port}"));
    wait_until_node_listed(&nodes[0], &format!(":{port}@"));
    assert_eq!(
        get_key_counts(&run_json_audit(&nodes[0].get_url(), &[])),
        [1, 1],
        "only the host name is reachable"
    );
    run_with_rules("apply", "a* audit", &nodes[0].get_url()).assert_output(
        0,
        "…in force on 2 nodes",
        "",
    );
}

#[test]
fn load_balancer_with_unrelated_backends_is_refused() {
    let servers = [(); 3].map(|()| ServerBuilder::with_rules("").start());
    let balancer_url = start_load_balancer(&servers.each_ref().map(|server| server.port));
    create_cli_command(&["audit", &balancer_url]).run().assert_error("load balancer");
    for command in ["diff", "apply"] {
        run_with_rules(command, "a* audit", &balancer_url).assert_error("load balancer");
    }
    assert_eq!(
        servers.each_ref().map(|server| server.connect().get_module_stat("rules")),
        [0, 0, 0]
    );
}

#[test]
fn primary_and_replica_are_both_reached_through_a_load_balancer() {
    let ((primary, _client), replica) = (
        start_with_sample_keys(ServerBuilder::with_rules("")),
        ServerBuilder::with_rules("").start(),
    );
    replica.replicate_from(&primary);
    let primary_first_url = start_load_balancer(&[primary.port, replica.port]);
    run_with_rules("diff", "", &primary_first_url).assert_output(0, "…: same\n…: same", "");
    let replica_first_url = start_load_balancer(&[replica.port, primary.port]);
    run_with_rules("diff", "", &replica_first_url).assert_error("load balancer");
    assert_eq!(
        get_key_counts(&run_json_audit(&replica_first_url, &[])),
        [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]
    );
}

#[test]
fn replica_address_routed_to_another_replica_is_an_error() {
    let [primary, other_primary, visible_replica] =
        [(); 3].map(|()| ServerBuilder::with_rules("").start());
    let config = format!("replica-announce-port {}", visible_replica.port);
    let hidden_replica = ServerBuilder::without_module().with_config(&config).start();
    hidden_replica.replicate_from(&primary);
    for (upstream, cause) in [
        (&primary, "…another of the listed replicas answers there…"),
        (&other_primary, "…a server with another master_replid answers there…"),
    ] {
        visible_replica.replicate_from(upstream);
        let mut client = primary.connect();
        wait_until("the replica is online", || {
            client.get_info_field("replication", "slave0").unwrap().contains("state=online")
        });
        run_with_rules("diff", "", &primary.get_url()).assert_output(2, "…: same", cause);
    }
}
