//! Sweeps and undos in a cluster, through failovers and slot migrations.

use safestr_testkit::*;

use crate::sweeper::*;

/// Three shards, and a replica of the first.
fn start_three_shards(builder: ServerBuilder) -> [Server; 4] {
    let nodes = start_cluster(
        [(); 4].map(|()| builder.clone().with_config("cluster-allow-replica-migration no")),
        3,
    );
    nodes[3]
        .connect()
        .assert_replies(&format!("CLUSTER REPLICATE {}", nodes[0].get_cluster_node_id()));
    nodes.iter().for_each(|node| wait_until_node_listed(node, "slave"));
    nodes[3].wait_until_synced_with(&nodes[0]);
    nodes
}

/// Runs `template` for each index on every node. Only the one with the key's slot accepts it.
fn populate_cluster(nodes: &[Server], indexes: std::ops::Range<usize>, template: &str) {
    nodes.iter().for_each(|node| _ = node.connect().send_bulk_commands(indexes.clone(), template));
}

fn count_persistent_keys(primaries: &[Server]) -> i64 {
    primaries.iter().map(|node| node.connect().count_persistent_keys()).sum()
}

/// Promotes the replica, so that `nodes[1..]` are the primaries.
fn run_failover(nodes: &[Server; 4]) {
    nodes[3].wait_until_synced_with(&nodes[0]);
    nodes[3].connect().assert_replies("CLUSTER FAILOVER TAKEOVER");
    let role = format!("slave {}", nodes[3].get_cluster_node_id());
    nodes.iter().for_each(|node| wait_until_node_listed(node, &role));
    nodes[0].wait_until_synced_with(&nodes[3]);
}

/// Moves the slots of up to `key_count` keys that match `pattern`.
fn run_resharding(
    primaries: &[Server],
    [source, target]: [&Server; 2],
    pattern: &str,
    key_count: usize,
) {
    let (mut source_client, mut target_client) = (source.connect(), target.connect());
    let (source_id, target_id) = (source.get_cluster_node_id(), target.get_cluster_node_id());
    for key in
        source_client.run_command(&format!("KEYS {pattern}")).get_items().iter().take(key_count)
    {
        let slot =
            source_client.run_command(&format!("CLUSTER KEYSLOT {}", key.to_text())).as_integer();
        let keys =
            source_client.run_command(&format!("CLUSTER GETKEYSINSLOT {slot} 9999")).get_items();
        if keys.is_empty() {
            continue;
        }
        target_client.assert_replies(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}"));
        source_client.assert_replies(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}"));
        migrate_keys(source, target, &keys.iter().map(Reply::to_text).collect::<Vec<_>>());
        for node in [target, source].into_iter().chain(primaries) {
            node.connect().assert_replies(&format!("CLUSTER SETSLOT {slot} NODE {target_id}"));
        }
    }
}

/// Runs the code block of docs/rollout.md. A failover and a reshard precede its last command.
#[test]
fn documented_commands_audit_sweep_and_undo_on_a_cluster() {
    let nodes = start_three_shards(ServerBuilder::without_module());
    populate_cluster(&nodes[..3], 0..3_000, "SET session:% v");
    populate_cluster(&nodes[..3], 3_000..9_000, "SET session:% v EX 1800");
    populate_cluster(&nodes[..3], 0..200, "SET invoice_seq:% 1");

    let manual_text = read_project_file("docs/rollout.md");
    let transcript = manual_text
        .split("```shell-session\n$ cat ttl.rules\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let [rules, audit, sweep, undo] = transcript.split("$ safestr ").collect::<Vec<_>>()[..] else {
        panic!("expected a file and three commands in {transcript}")
    };
    let sweeper = Sweeper::new(rules);
    let run_step = |step: &str| {
        let (command_line, expected) = step.split_once('\n').unwrap();
        let command_line = command_line.replace("10.0.0.1:6379", &nodes[0].get_address());
        let command_line = command_line.replace("ttl.rules", "$DIR/ttl.rules").replace('\'', "");
        let expected =
            expected.trim_end().replace("\n⋮\n", "…").replace("⋮\n", "…").replace("\n⋮", "…");
        sweeper.create_command(&command_line).run().assert_output(0, &expected, "");
    };
    run_step(audit);
    run_step(sweep);
    assert_eq!(count_persistent_keys(&nodes[..3]), 200);
    run_failover(&nodes);
    run_resharding(&nodes[1..], [&nodes[3], &nodes[1]], "session:1???", 4);
    run_resharding(&nodes[1..], [&nodes[1], &nodes[2]], "session:2???", 4);
    run_step(undo);
    assert_eq!(count_persistent_keys(&nodes[1..]), 3_200);
}

#[test]
fn undo_merges_the_journals_of_all_module_nodes() {
    let mut nodes = start_three_shards(ServerBuilder::with_rules(""));
    let (sweeper, url) = (Sweeper::new(RULES), nodes[1].get_url());
    for tag in ["a", "b", "c"] {
        populate_cluster(&nodes[..3], 0..100, &format!("SET k:{{{tag}}}:% v"));
    }
    let apply_rules =
        || sweeper.create_command(&format!("apply $DIR/ttl.rules {url} --allow-empty")).run();
    apply_rules().assert_output(0, "The rules reach 300 keys…1 rule in force on 4 nodes", "");
    wait_until("the sweeps end", || count_persistent_keys(&nodes[..3]) == 0);
    sweeper.set_rules("");
    apply_rules().assert_output(0, "…", "");
    run_failover(&nodes);
    run_resharding(&nodes[1..], [&nodes[3], &nodes[1]], "k:*", 1);
    run_resharding(&nodes[1..], [&nodes[2], &nodes[3]], "k:*", 1);
    nodes[3].connect().assert_replies("SAFE.UNDO * DRYRUN => [\"restored\", 0…\"complete\", 0]");
    assert_eq!(sweeper.undo_keys(&url, "--match *:?"), 30);
    sweeper.assert_incomplete_undo(&url, "--node-only --dry-run", 90, "--node-only leaves out");

    // The old primary has the records of `{b}`.
    let (address, id) = (nodes[0].get_address(), nodes[0].get_cluster_node_id());
    nodes[0].kill();
    sweeper.assert_incomplete_undo(&url, "", 180, &format!("{address}: cannot connect"));
    nodes[1..]
        .iter()
        .for_each(|node| _ = node.connect().assert_replies(&format!("CLUSTER FORGET {id}")));
    sweeper.assert_incomplete_undo(&url, "", 0, &format!("keys from the primary {id}"));
}

#[test]
fn slot_migration_during_a_sweep_loses_no_journal_or_backup_record() {
    let nodes = start_cluster([(); 2].map(|()| ServerBuilder::without_module()), 2);
    let (sweeper, url) = (Sweeper::new(RULES), nodes[0].get_url());
    nodes[0].connect().populate_keys(600, "SET k:{b}:% v");
    let process = sweeper.start_suspended_sweep(&nodes[0]);
    run_resharding(&nodes, [&nodes[0], &nodes[1]], "k:*", 1);
    process.resume_until_exit().assert_output(2, "…", "…a slot migration…the sweep is incomplete…");
    let remaining_key_count = count_persistent_keys(&nodes);
    assert!(remaining_key_count > 0 && sweeper.sweep_keys(&url, "") == remaining_key_count);
    assert_eq!(sweeper.undo_keys(&url, ""), 600);

    populate_cluster(&nodes, 0..50, "SET j:% v");
    sweeper.set_rules("j:* repair ttl 1s sweep");
    let url = nodes.each_ref().map(|node| create_sweep_user(node, "-@scripting"))[0].clone();
    assert_eq!(sweeper.sweep_keys(&url, "--backup $DIR/backup"), 50);
    sleep_ms(1_150);
    assert_eq!(
        (sweeper.undo_keys(&url, "--backup $DIR/backup"), count_persistent_keys(&nodes)),
        (50, 650)
    );
}
