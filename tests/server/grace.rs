//! Keys in grace. A test that must act within grace sets it to an hour, and ends it by changing the
//! rule.

use safestr_testkit::*;

const LONG_GRACE_RULE: &str = "k:* repair ttl 10m grace 1h";
const END_GRACE_COMMAND: &str = "SAFE.POLICY SET k:* repair ttl 10m grace 0";

#[test]
fn policy_change_applies_to_keys_in_grace() {
    let (_server, mut client) = Server::start_with_rules(&format!(
        "{LONG_GRACE_RULE}; x:* repair ttl 10m grace 1h; a:* audit grace 1h"
    ));
    client.assert_replies("INCR k:1\nINCR k:free\nINCR x:1\nINCR a:1");
    assert_eq!(client.get_module_stat("pending"), 4);
    client.assert_replies(
        "SAFE.POLICY LOAD \"k:* repair ttl 5m grace 0; k:free exempt; a:* repair ttl 2m grace 0\"",
    );
    client
        .wait_until_idle()
        .assert_replies("TTL k:1 => ~300\nTTL k:free => -1\nTTL x:1 => -1\nTTL a:1 => ~120");
}

#[test]
fn key_that_predates_the_rule_is_unchanged() {
    let (_server, mut client) = Server::start_with_rules("");
    client
        .assert_replies("SET k:old v\nSET k:text v\nSET k:replaced v")
        .assert_replies(END_GRACE_COMMAND)
        .assert_replies(
            "GET k:old
        SETNX k:old x => 0
        SET k:old x NX => nil
        SET k:old x IFEQ wrong => nil
        PERSIST k:old => 0
        RENAMENX k:text k:old => 0
        COPY k:text k:old => 0
        INCR k:text => -ERR…
        MULTI
        MSET k:old x
        DISCARD
        MSET k:replaced x",
        );
    client
        .wait_until_idle()
        .assert_replies("TTL k:old => -1\nTTL k:text => -1\nTTL k:replaced => ~600");
    client.assert_replies("DEBUG RELOAD").wait_until_idle().assert_replies("TTL k:old => -1");
}

#[test]
fn in_place_update_is_repaired_only_where_it_is_undetectable() {
    let (_server, mut client) = Server::start_with_rules("");
    client
        .assert_replies("SET k:old 1")
        .assert_replies(END_GRACE_COMMAND)
        .assert_replies("RPUSH k:list a\nINCR k:old\nINCR k:new");
    let expected = if get_server_version().detects_in_place_updates() { "-1" } else { "~600" };
    client.wait_until_idle().assert_replies(&format!("TTL k:old => {expected}\nTTL k:new => ~600"));
}

#[test]
fn in_place_update_is_detected_in_every_database() {
    let (server, mut client) = Server::start_with_rules("");
    let mut other_client = server.connect();
    for db in 0..4 {
        client.assert_replies(&format!("SELECT {db}\nSET k:old 1"));
    }
    client.assert_replies(END_GRACE_COMMAND);
    other_client.assert_replies("SELECT 3");
    for db in [0, 2, 1, 2, 0] {
        client.assert_replies(&format!("SELECT {db}\nINCR k:old\nINCR k:old\nINCR k:new"));
        other_client.assert_replies("INCR k:old\nINCR k:new");
    }
    let expected = if get_server_version().detects_in_place_updates() { "-1" } else { "~600" };
    for db in 0..4 {
        client
            .wait_until_idle()
            .assert_replies(&format!("SELECT {db}\nTTL k:old => {expected}\nTTL k:new => ~600"));
    }
}

#[test]
fn hash_is_repaired_when_a_write_removes_its_last_field_ttl() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m type hash grace 0");
    if !get_server_version().has_field_ttls() {
        client.assert_replies("HEXPIRE k:1 9000 FIELDS 1 a => -ERR unknown command…");
        return;
    }
    for (key, write_command) in [("k:1", "HSET k:1 a 2"), ("k:2", "HDEL k:2 a")] {
        client
            .assert_replies(&format!(
                "MULTI\nHSET {key} a 1 b 1\nHEXPIRE {key} 9000 FIELDS 1 a\nEXEC"
            ))
            .wait_until_idle();
        client
            .assert_replies(&format!("HSET {key} b 2"))
            .wait_until_idle()
            .assert_replies(&format!("TTL {key} => -1"));
        client
            .assert_replies(write_command)
            .wait_until_idle()
            .assert_replies(&format!("TTL {key} => ~600"));
    }
}

#[test]
fn key_recreated_after_expiry_or_eviction_is_new() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m grace 0");
    client.assert_replies("DEBUG SET-ACTIVE-EXPIRE 0\nSET k:1 5 PX 1");
    sleep_ms(10);
    client
        .assert_replies("DBSIZE => 1\nINCR k:1 => 1")
        .wait_until_idle()
        .assert_replies("TTL k:1 => ~600");

    client.populate_keys(20_000, "INCR old:%");
    let used_memory = client.get_info_number("used_memory");
    client.assert_replies(&format!(
        "CONFIG SET maxmemory-policy allkeys-random\nCONFIG SET maxmemory {used_memory}"
    ));
    // These keys outweigh the buffers and the old hash table that the server's cron may free.
    client.populate_keys(10_000, "INCR k:new%").wait_until_idle();
    assert!(client.get_info_number("evicted_keys") > 1_000);
    let keys = client.assert_replies("CONFIG SET maxmemory 0").run_command("KEYS k:*").get_items();
    assert!(keys.iter().all(|key| client.run_args(&["TTL", &key.to_text()]).as_integer() > 0));
}

#[test]
fn msetex_with_a_valid_ttl_queues_no_key() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m max 1h grace 1h");
    client.assert_replies("INCR k:3\nMSETEX 3 k:1 a k:2 b k:3 c EX 99 => 1");
    client.assert_replies("MULTI\nMSETEX 2 k:4 a k:5 b EX 99\nEXEC");
    assert_eq!((client.get_module_stat("pending"), client.get_module_stat("flagged")), (0, 0));
    client.assert_replies("MSETEX 3 k:1 a k:2 b k:3 c EX 9999 => 1");
    assert_eq!((client.get_module_stat("pending"), client.get_module_stat("flagged")), (3, 1));
}

#[test]
fn key_that_the_module_repeatedly_overwrites_is_repaired() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m grace 200ms");
    let mut values = ["a", "longer"].into_iter().cycle();
    wait_until("the key is repaired", || {
        client.run_args(&["SET", "k:1", values.next().unwrap(), "IFNE", "x"]);
        client.get_module_stat("repaired") > 0
    });
}

#[test]
fn key_loaded_from_the_aof_is_not_new() {
    let (mut server, mut client) = ServerBuilder::with_rules("")
        .with_config("appendonly yes\nappendfsync always")
        .start_and_connect();
    client.assert_replies("SET k:old 1");
    let mut client = server
        .restart_with_config(|config| config.replace(".so", ".so k:* repair ttl 10m grace 0"));
    let expected = if get_server_version().detects_in_place_updates() { "-1" } else { "~600" };
    client
        .assert_replies("SET k:x 1\nINCR k:old")
        .wait_until_idle()
        .assert_replies(&format!("TTL k:old => {expected}"));
}

#[test]
fn repeatedly_written_key_is_repaired() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m grace 200ms");
    for write_command in ["INCR k:1", "SET k:2 v KEEPTTL", "SET k:3 v"] {
        let key = &write_command.split(' ').nth(1).unwrap();
        let initial_repaired_count = client.get_module_stat("repaired");
        wait_until(key, || {
            client.assert_replies(write_command).get_module_stat("repaired")
                > initial_repaired_count
        });
    }
}

/// The repair of `timer` shows that 2 s of grace have passed, and that of `k:old` that the grace of
/// the keys' first creation has ended.
#[test]
fn grace_restarts_for_a_recreated_key() {
    let (_server, mut client) = Server::start_with_rules(
        "k:* repair ttl 10m max 1h grace 1h; timer repair ttl 10m grace 2s",
    );
    client.assert_replies("INCR k:deleted\nINCR k:expired\nINCR k:old\nINCR timer");
    wait_until("timer is repaired", || client.run_command("TTL timer").as_integer() > 0);
    client.run_in_lockstep(|client| {
        client.assert_replies("DEL k:deleted\nINCR k:deleted\nPEXPIRE k:expired 1");
        wait_until("the key expires", || {
            client.run_command("EXISTS k:expired").matches_pattern("0")
        });
        client.assert_replies("INCR k:expired\nSAFE.POLICY SET k:* repair ttl 10m max 1h grace 2s");
        wait_until("the old key is repaired", || client.run_command("TTL k:old").as_integer() > 0);
        client.assert_replies("TTL k:deleted => -1\nTTL k:expired => -1");
    });
    client.wait_until_idle().assert_replies("TTL k:deleted => ~600\nTTL k:expired => ~600");
}

#[test]
fn keys_in_grace_are_tracked_across_databases() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("SELECT 2\nSET k:1 old\nSELECT 4\nSET k:2 old\nSET k:3 old");
    client.assert_replies(&format!("SAFE.POLICY SET {LONG_GRACE_RULE}")).assert_replies(
        r#"SELECT 1
        INCR k:1
        SWAPDB 1 2
        SELECT 3
        INCR k:2
        FLUSHDB
        SWAPDB 3 4
        EVAL "redis.call('SELECT', 9) redis.call('SET', 'tmp', 1) redis.call('RENAME', 'tmp', 'k:3')" 0"#,
    );
    client.assert_replies(END_GRACE_COMMAND).wait_until_idle().assert_replies(
        "SELECT 1\nTTL k:1 => -1\nSELECT 2\nTTL k:1 => ~600
        SELECT 3\nTTL k:2 => -1\nTTL k:3 => -1\nSELECT 9\nTTL k:3 => ~600",
    );
}

#[test]
fn script_write_is_tracked_in_the_database_of_its_caller() {
    let (server, mut client) = Server::start_with_rules("");
    let (mut first_client, mut second_client) = (server.connect(), server.connect());
    client.assert_replies("SET k:1 old").assert_replies(END_GRACE_COMMAND);
    first_client.assert_replies("SELECT 1\nSET k:1 v EX 99");
    client.assert_replies("CLIENT PAUSE 600000 WRITE");
    let paused_scripts = [
        (&mut first_client, "redis.call('PERSIST', 'k:1') error('late')"),
        (&mut second_client, "return 1"),
    ];
    for (index, (caller, script)) in paused_scripts.into_iter().enumerate() {
        caller.send_command(&format!("EVAL \"{script}\" 0"));
        wait_until("the pause blocks the script", || {
            client.get_info_field("clients", "blocked_clients") == Some((index + 1).to_string())
        });
    }
    client.assert_replies("CLIENT UNPAUSE");
    assert!(
        first_client.read_reply().is_error() && second_client.read_reply().matches_pattern("1")
    );
    client.wait_until_idle().assert_replies("TTL k:1 => -1\nSELECT 1\nTTL k:1 => ~600");
}

#[test]
fn only_a_valid_ttl_removes_a_key_from_the_queue() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m max 1h grace 1h");
    client.assert_replies(
        r#"INCR k:0
        INCR k:1
        CONFIG SET safestr.policy "" maxmemory bogus => -ERR…
        SET k:2 1 EX 99999
        INCREX k:2 EX 10 ENX
        BITFIELD k:3 OVERFLOW FAIL INCRBY u2 0 100 => [nil]
        RESTORE-ASKING k:4 0 "\x00\xc0\x0a\x09\x00\xbe\x6d\x06\x89\x5a\x28\x00\x0a"
        EVAL "redis.call('DEL', 'k:1') redis.call('INCR', 'k:1')" 0
        SAFE.POLICY SET k:* repair ttl 10m max 1h grace 0"#,
    );
    client
        .wait_until_idle()
        .assert_replies("TTL k:0 => ~600\nTTL k:1 => ~600\nTTL k:2 => ~3600\nTTL k:4 => ~600");
    client.assert_replies("TTL k:3 => ~600");
}

/// On Valkey 9, some event subscriptions make `MOVE` and `COPY` switch the caller's database.
#[test]
fn move_and_copy_do_not_change_the_selected_database() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m type any grace 0");
    client.assert_replies(
        "SET here 1\nINCR k:1\nCOPY k:1 k:2 DB 5\nEXISTS here => 1\nMOVE k:1 6\nEXISTS here => 1",
    );
    client.wait_until_idle().assert_replies("SELECT 5\nTTL k:2 => ~600\nSELECT 6\nTTL k:1 => ~600");
}

#[test]
fn copy_in_a_transaction_is_tracked_in_the_destination_database() {
    let (_server, mut client) = Server::start_with_rules("");
    client
        .assert_replies("SET k:1 old")
        .assert_replies(END_GRACE_COMMAND)
        .assert_replies("MULTI\nCOPY k:1 k:1 DB 5\nEXEC => [1]");
    client.wait_until_idle().assert_replies("TTL k:1 => -1\nSELECT 5\nTTL k:1 => ~600");
}

#[test]
fn key_created_by_an_unblocked_command_is_repaired() {
    let (server, mut client) = Server::start_with_rules("k:* repair ttl 10m type list grace 0");
    let mut blocked_client = server.connect();
    blocked_client.send_command("BLMOVE source k:1 LEFT LEFT 0");
    wait_until("BLMOVE blocks", || {
        client.get_info_field("clients", "blocked_clients").unwrap() == "1"
    });
    client.assert_replies("RPUSH source job").wait_until_idle().assert_replies("TTL k:1 => ~600");
}

#[test]
fn key_that_gets_a_ttl_is_dequeued() {
    let (_server, mut client) = Server::start_with_rules(LONG_GRACE_RULE);
    client.populate_keys(100, "INCR k:%");
    assert_eq!(client.get_module_stat("pending"), 100);
    client
        .populate_keys(40, "EXPIRE k:% 99")
        .populate_keys(70, "DEL k:%")
        .populate_keys(90, "SET k:% v EX 99");
    wait_until("only 10 keys are in grace", || client.get_module_stat("pending") == 10);
    client
        .assert_replies("SELECT 1")
        .populate_keys(100, "SET k:% v EX 99")
        .populate_keys(100, "EXPIRE k:% 9")
        .populate_keys(100, "DEL k:%");
    wait_until("10 keys are still in grace", || client.get_module_stat("pending") == 10);
}

/// Names of 4 KiB fill the queue's 64 MiB with about 15,800 keys.
#[test]
fn full_queue_repairs_its_oldest_keys_early_or_counts_them_as_dropped() {
    let (_server, mut client) = Server::start_with_rules(LONG_GRACE_RULE);
    let (replica, mut replica_client) =
        Server::start_with_rules("k:* repair ttl 10m grace 1h; r:* repair ttl 10m grace 0");
    let padding = "x".repeat(4096);
    client.populate_keys(20_000, &format!("INCR k:%:{padding}"));
    wait_until("the queue is within its bound", || client.get_module_stat("pending") < 16_000);
    client.assert_replies(&format!("TTL k:0:{padding} => ~600\nTTL k:19999:{padding} => -1"));
    assert_eq!(
        (
            client.get_module_stat("early") + client.get_module_stat("pending"),
            client.get_module_stat("dropped")
        ),
        (20_000, 0)
    );

    let (primary, mut client) = ServerBuilder::without_module().start_and_connect();
    replica.replicate_from(&primary);
    client.populate_keys(20_000, &format!("INCR r:%:{padding}"));
    replica.wait_until_synced_with(&primary);
    wait_until("the replica's queue is within its bound", || {
        replica_client.get_module_stat("pending") < 16_000
    });
    wait_until("the replica counts the other keys as dropped", || {
        replica_client.get_module_stat("dropped") + replica_client.get_module_stat("pending")
            == 20_000
    });
    assert_eq!(replica_client.count_persistent_keys(), 20_000);
}
