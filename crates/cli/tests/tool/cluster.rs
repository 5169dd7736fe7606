//! A cluster of two shards, the first of which has a replica.

use safestr_testkit::*;

use crate::harness::*;

/// The slot of `{b}`, on the first shard. `{a}` is on the second.
const MIGRATED_SLOT: u32 = 3300;

fn start_populated_cluster() -> [Server; 3] {
    let nodes = start_cluster([(); 3].map(|()| ServerBuilder::with_rules("")), 2);
    let mut clients = nodes.each_ref().map(Server::connect);
    clients[2].assert_replies(&format!("CLUSTER REPLICATE {}", nodes[0].get_cluster_node_id()));
    nodes.iter().for_each(|node| wait_until_node_listed(node, "slave"));
    clients[0].populate_keys(300, "SET sess:{b}:% v");
    clients[1].populate_keys(400, "SET sess:{a}:% v EX 999").populate_keys(500, "RPUSH {a}jobs %");
    nodes[2].wait_until_synced_with(&nodes[0]);
    nodes
}

#[test]
fn audit_of_any_node_reports_every_shard() {
    let mut nodes = start_populated_cluster();
    for node in &nodes {
        let report = run_json_audit(&node.get_url(), &[]);
        assert_eq!(get_key_counts(&report), [701, 301]);
        assert_eq!(report["largest"][0]["key"], "{a}jobs");
    }
    assert_eq!(get_key_counts(&run_json_audit(&nodes[0].get_url(), &["--node-only"])), [300, 300]);

    let documentation = include_str!("../../../../docs/tool.md");
    let grant = documentation.lines().find(|line| line.starts_with("ACL SETUSER auditor")).unwrap();
    nodes.iter().for_each(|node| _ = node.connect().assert_replies(grant));
    let auditor_url = format!("redis://auditor:secret@{}", nodes[2].get_address());
    assert_eq!(
        get_notes(&run_json_audit(&auditor_url, &[])),
        get_notes(&run_json_audit(&nodes[2].get_url(), &[]))
    );

    nodes[0].connect_as_user("reader", "~* +@read +@connection");
    let reader_url = format!("redis://reader:secret@{}", nodes[0].get_address());
    create_cli_command(&["audit", &reader_url]).run().assert_error("allow CLUSTER NODES");

    nodes[1].kill();
    create_cli_command(&["audit", &nodes[0].get_url()])
        .run()
        .assert_error(&format!("{}: cannot", nodes[1].get_address()));
}

#[test]
fn audit_fails_during_a_slot_migration() {
    let nodes = start_populated_cluster();
    let (target_id, empty_slot) = (nodes[1].get_cluster_node_id(), MIGRATED_SLOT + 1);
    nodes[0]
        .connect()
        .assert_replies(&format!("CLUSTER SETSLOT {MIGRATED_SLOT} MIGRATING {target_id}"));
    create_cli_command(&["audit", &nodes[1].get_url()]).run().assert_error("slots are moving");
    nodes[0].connect().assert_replies(&format!("CLUSTER SETSLOT {MIGRATED_SLOT} STABLE"));

    // This migration starts and ends during the scan, and no reply about a key reveals it.
    let process = start_suspended_audit(&nodes[0], &[]);
    for node in [&nodes[1], &nodes[0]] {
        node.connect().assert_replies(&format!("CLUSTER SETSLOT {empty_slot} NODE {target_id}"));
    }
    process.resume_until_exit().assert_error("slots are moving");
}

#[test]
fn apply_reaches_every_node_and_reports_an_unreachable_node() {
    let mut nodes = start_populated_cluster();
    let replica_url = nodes[2].get_url();
    let run_with_rules = |command, rules| {
        create_cli_command(&[command, TextFile::new(rules).path(), &replica_url]).run()
    };
    run_with_rules("apply", "a* audit").assert_output(
        0,
        "…changed…changed…1 rule in force on 3 nodes",
        "",
    );
    nodes[1].connect().assert_replies("SAFE.POLICY SET b* audit");
    run_with_rules("diff", "a* audit").assert_output(
        1,
        &format!("…{}: differs\n  - b* audit\n…", nodes[1].get_address()),
        "",
    );

    nodes[1].kill();
    let cause =
        format!("safestr: {}: cannot connect…failed on 1 of 3 nodes", nodes[1].get_address());
    run_with_rules("apply", "c* audit").assert_output(
        2,
        &format!("{}: changed…", nodes[0].get_address()),
        &cause,
    );
}
