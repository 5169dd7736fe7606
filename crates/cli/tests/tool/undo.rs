//! `undo` outside a cluster: the tool's journal, the module's, and what they may lack.

use std::fs;

use safestr_core::expiry::undo_record::UndoRecord;
use safestr_journal::Block;
use safestr_testkit::*;

use crate::sweeper::*;

fn sweep_with_module(client: &mut Client) {
    client.assert_replies(&format!("SAFE.POLICY SET {RULES}")).wait_until_idle();
    client.assert_replies("SAFE.POLICY DEL k:*");
}

/// Moves the deadline of each key `k:<n>` by `shift_ms`, as a client that sets a similar TTL does.
fn shift_deadlines(client: &mut Client, key_count: usize, shift_ms: i64) {
    let script =
        format!("redis.call('PEXPIRE', KEYS[1], redis.call('PTTL', KEYS[1]) + {shift_ms})");
    client.populate_keys(key_count, &format!("EVAL \"{script}\" 1 k:%"));
}

#[test]
fn a_similar_deadline_matches_only_where_keys_may_have_been_migrated() {
    let (server, mut client) = Server::start_with_rules("");
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    sweep_with_module(client.assert_replies("DEBUG POPULATE 20 k"));
    client.assert_replies("DEBUG POPULATE 40 k");
    assert_eq!(sweeper.sweep_keys(&url, ""), 20);
    shift_deadlines(&mut client, 40, 300);
    assert_eq!(sweeper.undo_keys(&url, ""), 0);

    let other_server = ServerBuilder::without_module().start();
    let keys: Vec<_> = (0..40).map(|index| format!("k:{index}")).collect();
    migrate_keys(&server, &other_server, &keys);
    assert_eq!(sweeper.undo_keys(&other_server.get_url(), "--dry-run"), 20);
    migrate_keys(&other_server, &server, &keys);
    shift_deadlines(&mut client, 5, 5_000);
    sweeper.assert_incomplete_undo(&url, "", 35, "it has run RESTORE");
    assert_eq!(client.count_persistent_keys(), 35);
}

#[test]
fn undo_skips_covered_keys_and_works_with_the_documented_acl_user() {
    let (server, mut client) = Server::start_with_rules("");
    let grant = read_project_file("docs/tool.md");
    let module_grant =
        grant.lines().find_map(|line| line.strip_prefix("ACL SETUSER sweeper +")).unwrap();
    let (sweeper, url) =
        (Sweeper::new(RULES), create_sweep_user(&server, &format!("+{module_grant}")));
    client
        .assert_replies("DEBUG POPULATE 30 k")
        .assert_replies(&format!("SAFE.POLICY SET {RULES}"));
    client.wait_until_idle().assert_replies("SAFE.POLICY SET k:1* exempt");
    let output = sweeper.run_undo(&url, "--yes");
    output.assert_output(
        0,
        "Restored 11 keys.\nA rule of the module would repair 19 more keys again…",
        "",
    );

    // The module now treats the tool's deadlines as client deadlines that equal its own.
    client.assert_replies("SAFE.POLICY LOAD \"\"");
    assert_eq!([sweeper.sweep_keys(&url, ""), sweeper.undo_keys(&url, "")], [11, 30]);
    sweeper.assert_incomplete_undo(&create_sweep_user(&server, ""), "", 0, "NOPERM");
}

#[test]
fn undo_reads_the_old_primary_after_a_failover_and_is_incomplete_without_it() {
    let [(mut old_primary, mut client), (new_primary, mut new_client)] =
        [(); 2].map(|()| Server::start_with_rules(""));
    client.assert_replies("DEBUG POPULATE 50 k");
    new_primary.replicate_from(&old_primary);
    sweep_with_module(&mut client);
    let (sweeper, url) = (Sweeper::new(RULES), new_primary.get_url());
    assert_eq!(sweeper.undo_keys(&old_primary.get_url(), "--match k:?"), 10);
    new_primary.wait_until_synced_with(&old_primary);
    new_client.assert_replies("REPLICAOF NO ONE");
    sweeper.assert_incomplete_undo(&url, "", 0, "it may have keys from the primary");

    old_primary.replicate_from(&new_primary);
    assert_eq!(sweeper.undo_keys(&url, "--match k:1*"), 10);
    old_primary.kill();
    sweeper.assert_incomplete_undo(&url, "", 0, "it may have keys from the primary");
    assert_eq!(new_client.count_persistent_keys(), 20);
}

#[test]
fn a_journal_of_version_1_is_read_by_the_tool_and_by_the_module() {
    let (server, mut client) = Server::start_with_rules("");
    let deadline = 4_000_000_000_000;
    client.populate_keys(4, &format!("SET k:% v PXAT {deadline}"));
    client.assert_replies(&format!("PEXPIREAT k:3 {}", deadline + 7));
    let create_record =
        |index| UndoRecord::new_version_1(0, format!("k:{index}").as_bytes(), deadline, 0);
    let block = Block {
        time: 1,
        retention_deadline: deadline,
        records: (0..4).map(create_record).collect(),
    };
    fs::create_dir(server.get_journal_directory()).unwrap();
    let file = [b"safestr journal 1\n", &block.encode()[..]].concat();
    fs::write(server.get_journal_directory().join("sweep-1-0"), file).unwrap();
    client.assert_replies("SAFE.UNDO k:0 => [\"restored\", 1…");
    assert_eq!(Sweeper::new(RULES).undo_keys(&server.get_url(), ""), 3);
}

#[test]
fn a_missing_or_damaged_journal_makes_undo_incomplete() {
    let (server, _) = start_leaking_server(1_500);
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    sweeper.assert_incomplete_undo(&url, "", 0, "there is no journal in");
    sweeper.assert_incomplete_undo(&url, "--journal $DIR/typo", 0, "cannot read the journal");
    assert_eq!(sweeper.sweep_keys(&url, ""), 1_500);
    let path = &sweeper.list_journal_files()[0];
    let mut bytes = fs::read(path).unwrap();
    let first_record_count = i64::from_le_bytes(bytes[30..38].try_into().unwrap());
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    sweeper.assert_incomplete_undo(&url, "", first_record_count, "is damaged");

    let (server, mut client) = Server::start_with_rules("journal-size=0");
    sweep_with_module(client.assert_replies("SET k:1 v"));
    Sweeper::new(RULES).assert_incomplete_undo(
        &server.get_url(),
        "",
        0,
        "its module's journal is off",
    );
}

/// The number of partitions follows from the lengths of the files, so a sparse one raises it.
#[test]
fn a_large_journal_is_read_in_partitions() {
    let (server, mut client) = start_leaking_server(300);
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    assert_eq!(sweeper.sweep_keys(&url, ""), 300);
    fs::File::create(sweeper.get_path("safestr/sweep-sparse")).unwrap().set_len(150 << 20).unwrap();
    client.assert_replies("CONFIG RESETSTAT");
    sweeper.assert_incomplete_undo(&url, "", 300, "sweep-sparse is damaged");
    assert!(client.get_info_field("commandstats", "cmdstat_scan").unwrap().starts_with("calls=3,"));
}

#[test]
fn undo_finds_keys_moved_to_another_database() {
    for command in ["SWAPDB 0 3", "MOVE k:1 3\nMOVE k:2 3"] {
        let (server, mut client) = Server::start_with_rules("");
        let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
        sweep_with_module(client.assert_replies("SET k:1 v"));
        client.assert_replies("SET k:2 v\nSET k:3 v EX 3600");
        assert_eq!(sweeper.sweep_keys(&url, ""), 1);
        client.assert_replies(command);
        assert_eq!(sweeper.undo_keys(&url, ""), 2);
        client.assert_replies("SELECT 3\nTTL k:1 => -1\nTTL k:2 => -1");
    }
}

#[test]
fn another_journal_directory_is_reported_where_the_module_is_loaded() {
    let (server, mut client) = Server::start_with_rules("");
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    client.assert_replies("SET k:1 v");
    assert_eq!(sweeper.sweep_keys(&url, "--journal $DIR/journal"), 1);
    sweeper.assert_incomplete_undo(&url, "--journal $DIR", 0, "there is no journal in");
    sweeper.run_undo(&url, "--yes").assert_output(0, "Restored 0 keys.…with --journal.", "");
}
