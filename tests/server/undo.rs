//! `SAFE.UNDO`, and the record of changes in the server log.

use safestr_testkit::*;

const SWEEP_COMMAND: &str = "SAFE.POLICY SET k:* repair ttl 1h max 1d type any grace 0 sweep";

#[test]
fn undo_reverts_sweeps_repairs_and_caps_and_shortens_no_ttl() {
    let (server, mut client) = Server::start_with_rules("");
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&server);
    let start_ms =
        client.run_command("TIME").get_items()[0].to_text().parse::<i64>().unwrap() * 1_000;
    client.assert_replies(
        "SET k:swept v\nSET k:old-cut v EXAT 4000000000\nSET k:before v EX 3600\nSET k:since v",
    );
    client
        .assert_replies("SET k:again v\nSELECT 3\nSET k:swept v\nSELECT 0")
        .assert_replies(SWEEP_COMMAND)
        .wait_until_idle();
    client.assert_replies("SAFE.POLICY SET k:tag:* repair ttl 1h type set grace 0 renew").assert_replies(
        "INCR k:repaired\nSET k:cut v EXAT 4000000001\nSADD k:tag:1 a\nMULTI\nSADD k:tag:2 a\nEXPIRE k:tag:2 900\nEXEC",
    );
    client.wait_until_idle().assert_replies(
        "EXPIRE k:since 3600\nSET k:again v EX 3600\nINCR k:repaired\nTTL k:tag:2 => ~3960",
    );
    assert_eq!(client.run_command("SAFE.UNDO *").format_fields("restored covered"), "0 6");

    client.assert_replies("SAFE.POLICY LOAD \"k:* exempt\"");
    let initial_digest = client.run_command("DEBUG DIGEST");
    assert_eq!(client.run_command("safe.undo k:* dryrun").format_fields("restored covered"), "6 0");
    assert_eq!(client.run_command("DEBUG DIGEST"), initial_digest);
    assert_eq!(client.run_command("SAFE.UNDO k:s* DB 3").get_field("restored").as_integer(), 1);
    let reply = client.assert_replies("TTL k:swept").run_command("SAFE.UNDO k:*");
    assert!(
        reply.get_field("restored").matches_pattern("5")
            && (start_ms..start_ms + 60_000).contains(&reply.get_field("since").as_integer())
    );
    client.assert_replies(
        "TTL k:swept => -1\nTTL k:repaired => -1\nTTL k:tag:1 => -1\nTTL k:tag:2 => ~3960
        EXPIRETIME k:old-cut => 4000000000\nEXPIRETIME k:cut => 4000000001
        TTL k:before => ~3600\nTTL k:since => ~3600\nTTL k:again => ~3600",
    );
    assert_eq!(client.run_command("SAFE.UNDO *").format_fields("restored complete"), "0 1");
    replica.wait_until_synced_with(&server);
    assert_eq!(replica.connect().run_command("DEBUG DIGEST"), client.run_command("DEBUG DIGEST"));
}

/// An undo scans the keyspace once for each partition of the journal.
fn get_last_undo_pass_count(server: &Server) -> usize {
    // The module logs an undo in the same timer call that replies, so `PING` waits for that line.
    server.connect().assert_replies("PING");
    let log = server.read_log();
    log.rsplit_once("; passes: ").unwrap().1.lines().next().unwrap().parse().unwrap()
}

/// A `ttl` of ten minutes has a jitter window of one minute, so some client deadlines equal those
/// of the sweep. Under this `maxmemory`, the journal needs several partitions.
#[test]
fn partitioned_undo_restores_only_deadlines_that_the_module_set() {
    let (server, mut client) = Server::start_with_rules("");
    client
        .assert_replies("DEBUG POPULATE 300000 k")
        .send_bulk_commands(0..100_000, "SET k:own% v EX 600");
    client
        .assert_replies("SAFE.POLICY SET k:* repair ttl 10m sweep")
        .wait_until_idle()
        .assert_replies("SAFE.POLICY DEL k:*");
    client.send_bulk_commands(0..100_000, "EXPIRE k:% 600");
    client.send_bulk_commands(100_000..150_000, "SET k:% v EX 600");
    for batch_start in (150_000..200_000).step_by(10_000) {
        client
            .assert_replies("MULTI")
            .send_bulk_commands(batch_start..batch_start + 10_000, "EXPIRE k:% 600");
        client.assert_replies("EXEC");
    }
    client.assert_replies("CONFIG SET maxmemory 16mb");
    wait_until("the module uses the new maxmemory", || {
        client.assert_replies("SAFE.UNDO * DB 1");
        get_last_undo_pass_count(&server) > 1
    });
    assert_eq!(client.run_command("SAFE.UNDO *").get_field("restored").as_integer(), 100_000);
    // The sweep's records alone take 4.8 MB, and a partition at most an eighth of `maxmemory`.
    assert!(get_last_undo_pass_count(&server) >= 3);
    assert_eq!(client.assert_replies("TTL k:299999 => -1").count_persistent_keys(), 100_000);
}

#[test]
fn undo_waits_for_a_pause_to_end_and_rejects_invalid_calls() {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        "SAFE.UNDO * => [\"restored\", 0, \"covered\", 0, \"since\", nil, \"complete\", 1]",
    );
    assert!(!server.get_journal_directory().exists());
    client
        .assert_replies("SET k:1 v")
        .assert_replies(SWEEP_COMMAND)
        .wait_until_idle()
        .assert_replies(
            r#"SAFE.POLICY DEL k:*
        SAFE.UNDO => -ERR wrong number…
        SAFE.UNDO * DRY => -ERR syntax error
        SAFE.UNDO * DB => -ERR syntax error
        SAFE.UNDO * DB 99 => -ERR DB index is out of range
        MULTI
        SAFE.UNDO *
        EXEC => [-ERR SAFE.UNDO cannot run in MULTI or a script]
        CLIENT PAUSE 600000 WRITE"#,
        );
    let mut caller_client = server.connect();
    caller_client.send_command("SAFE.UNDO *");
    wait_until("the undo is running", || client.get_module_stat("undo_running") == 1);
    sleep_ms(100);
    client
        .assert_replies("SAFE.UNDO * => -ERR another undo…\nEXPIRETIME k:1")
        .assert_replies("CLIENT UNPAUSE");
    assert_eq!(caller_client.read_reply().get_field("restored").as_integer(), 1);
}

#[test]
fn safe_journal_returns_only_the_files_of_the_journal() {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        "SAFE.JOURNAL => [\"files\", [], \"since\", nil, \"gap\", 0…\nSAFE.JOURNAL lock => nil",
    );
    assert!(!server.get_journal_directory().exists());
    client.assert_replies("SET k:1 v").assert_replies(SWEEP_COMMAND).wait_until_idle();
    let name = client.run_command("SAFE.JOURNAL").get_field("files").get_items()[0].get_items()[0]
        .to_text();
    let bytes = std::fs::read(server.get_journal_directory().join(&name)).unwrap();
    assert_eq!(client.run_args(&["SAFE.JOURNAL", &name]).to_bytes(), bytes);
    client.assert_replies(
        "SAFE.JOURNAL ../redis.conf => nil\nSAFE.JOURNAL lock => nil\nSAFE.JOURNAL a b => -ERR syntax error
        MULTI\nSAFE.JOURNAL\nEXEC => [-ERR SAFE.JOURNAL cannot run in MULTI or a script]",
    );
}

#[test]
fn undo_is_incomplete_after_migrate_imports_a_key() {
    let (_source, mut source_client) = Server::start_with_rules("");
    let (target, mut client) = Server::start_with_rules("");
    source_client.assert_replies("SET k:1 v").assert_replies(SWEEP_COMMAND).wait_until_idle();
    client.assert_replies("RESTORE k:2 0 invalid => -ERR…");
    assert_eq!(client.run_command("SAFE.UNDO *").format_fields("restored complete"), "0 1");
    source_client.assert_replies(&format!("MIGRATE 127.0.0.1 {} k:1 0 9000", target.port));
    assert_eq!(client.run_command("SAFE.UNDO *").format_fields("restored complete"), "0 0");
}

#[test]
fn journal_copied_from_the_old_primary_works_after_a_failover() {
    let (old_primary, mut client) = Server::start_with_rules("");
    let (new_primary, mut replica_client) = Server::start_with_rules("");
    new_primary.replicate_from(&old_primary);
    client
        .populate_keys(100, "SET k:% v")
        .assert_replies(SWEEP_COMMAND)
        .wait_until_idle()
        .assert_replies("SAFE.POLICY DEL k:*");
    wait_until("the replica is online", || client.run_command("FAILOVER").matches_pattern("OK"));
    wait_until("the replica is promoted", || {
        replica_client.run_command("ROLE").matches_pattern("[\"master\"…")
    });
    old_primary.wait_until_synced_with(&new_primary);
    client
        .assert_replies("SAFE.UNDO k:* => -READONLY…\nSAFE.UNDO k:* DRYRUN => [\"restored\", 100…");
    replica_client.assert_replies(
        "SAFE.UNDO k:* => [\"restored\", 0, \"covered\", 0, \"since\", nil, \"complete\", 0]",
    );

    std::fs::create_dir_all(new_primary.get_journal_directory()).unwrap();
    for path in old_primary.list_journal_files() {
        std::fs::copy(&path, new_primary.get_journal_directory().join(path.file_name().unwrap()))
            .unwrap();
    }
    assert_eq!(
        replica_client
            .assert_replies("SAFE.UNDO k:* => [\"restored\", 100…")
            .count_persistent_keys(),
        100
    );
}

#[test]
fn undo_on_a_promoted_replica_keeps_a_renewed_ttl_and_is_incomplete() {
    let (primary, mut client) = Server::start_with_rules("k repair ttl 10m type set grace 0 renew");
    let (mut replica, mut replica_client) =
        ServerBuilder::with_rules("").with_config("appendonly yes").start_and_connect();
    replica.replicate_from(&primary);
    client.assert_replies("SADD k a").wait_until_idle();
    replica.wait_until_synced_with(&primary);
    replica_client
        .assert_replies(
            "REPLICAOF NO ONE\nSAFE.POLICY SET k repair ttl 1h type set renew\nSADD k b",
        )
        .wait_until_idle();
    assert_eq!(
        replica_client
            .assert_replies("SAFE.POLICY DEL k")
            .run_command("SAFE.UNDO k")
            .format_fields("restored complete"),
        "0 0"
    );
    replica_client.assert_replies("TTL k => ~3960");
    assert_eq!(replica.restart().run_command("SAFE.UNDO k").get_field("complete").as_integer(), 0);
}

#[test]
fn server_log_records_each_change_on_one_line() {
    let (server, mut client) = Server::start_with_rules("old:* audit");
    client.populate_keys(7, "SET k:% v").populate_keys(2, "SET j:% v");
    let mut admin_client = server.connect_as_user("ops", "+@all ~*");
    admin_client
        .assert_replies(r#"SAFE.POLICY LOAD "k:* repair ttl 1h sweep; j:* repair ttl 2h sweep""#)
        .wait_until_idle();
    admin_client.assert_replies(
        "SAFE.POLICY SET k:* audit\nSAFE.POLICY DEL j:*\nSAFE.UNDO k:*\nSAFE.UNDO \"a\\nb%s\"",
    );
    let digest = client.get_policy_digest();
    let log = server.read_log();
    for expected_line in [
        "rule 'old:* audit' added by the configuration; the policy digest is now x",
        "rule 'old:* audit' removed by user 'ops'",
        "rule 'k:* repair ttl 1h sweep' added by user 'ops'",
        "sweep finished: rule 'k:* repair ttl 1h sweep' changed 7 keys",
        "sweep finished: rule 'j:* repair ttl 2h sweep' changed 2 keys",
        "rule 'k:* repair ttl 1h sweep' changed to 'k:* audit' by user 'ops'",
        &format!(
            "rule 'j:* repair ttl 2h sweep' removed by user 'ops'; the policy digest is now {digest}"
        ),
        "undo of 'k:*' by user 'ops' finished: restored 7 keys",
        r"undo of 'a\x0ab%s' by user 'ops'",
    ] {
        assert!(log.contains(expected_line), "no {expected_line} in\n{log}");
    }
    if get_server_version().redis_version >= (7, 0) {
        admin_client.assert_replies("CONFIG SET safestr.policy \"new:* audit\"");
        let user_prefix =
            if get_server_version().redis_version >= (7, 2) { "user 'ops' with " } else { "" };
        assert!(
            server
                .read_log()
                .contains(&format!("rule 'new:* audit' added by {user_prefix}CONFIG SET"))
        );
    }
}

#[test]
fn violation_log_groups_entries_by_service() {
    let (server, mut admin_client) = Server::start_with_rules("k:* reject ttl 1m");
    for (violation_count, client_name) in [(1, "cart"), (2, "mail"), (3, "search")] {
        for _ in 0..violation_count {
            server.connect().assert_replies(&format!(
                "CLIENT SETNAME {client_name}\nSELECT 2\nSET k:1 v => -TTLPOLICY…"
            ));
        }
    }
    let mut expected = vec![r#"3 2 "search""#, r#"2 2 "mail""#, r#"1 2 "cart""#];
    if get_server_version().redis_version >= (7, 2) {
        server
            .connect()
            .assert_replies("CLIENT SETINFO LIB-NAME some-library\nSET k:1 v => -TTLPOLICY…");
        expected.insert(0, r#"1 0 "some-library""#);
    }
    let entries = admin_client.run_command("SAFE.LOG").get_items();
    assert_eq!(
        entries.iter().map(|entry| entry.format_fields("count db name")).collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn undo_skips_a_deadline_that_msetex_set() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("MSET a:1 v a:2 v\nSAFE.POLICY SET b:* repair ttl 5s max 10s");
    client.assert_replies("SAFE.POLICY SET a:* repair ttl 1h sweep").wait_until_idle();
    let deadline = client.run_command("PEXPIRETIME a:1").as_integer();
    client.assert_replies(&format!("MSETEX 2 x v a:1 mine PXAT {deadline}\nSAFE.POLICY DEL a:*"));
    client.wait_until_idle().assert_replies("SAFE.UNDO a:*\nTTL a:2 => -1");
    assert!(client.run_command("TTL a:1").as_integer() > 3_000);
}
