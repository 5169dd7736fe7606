//! The rule option `renew`.

use safestr_testkit::*;

#[test]
fn each_write_renews_the_key() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("SADD tag:old a\nSADD tag:idle a\nSADD seen:1 a\nEXPIRE seen:1 50").assert_replies(
        "SAFE.POLICY SET tag:* repair ttl 1000 max 1d type any grace 0 renew; seen:* audit ttl 1000 type set renew",
    );
    for (key, create_command, write_command) in [
        ("tag:set", "SADD _ a", "SADD _ b"),
        ("tag:list", "RPUSH _ a b", "LPOP _"),
        ("tag:stream", "XADD _ * f v", "XADD _ * f v"),
        ("tag:count", "INCR _", "INCR _"),
    ] {
        client
            .assert_replies(&create_command.replace('_', key))
            .wait_until_idle()
            .assert_replies(&format!("TTL {key} => ~1100"));
        // The key is exempt during `EXPIRE`, since the rule would extend this TTL immediately.
        client
            .assert_replies(&format!("SAFE.POLICY SET {key} exempt\nEXPIRE {key} 500"))
            .wait_until_idle();
        client
            .assert_replies(&format!("SAFE.POLICY DEL {key}\n{}", write_command.replace('_', key)));
        client.wait_until_idle().assert_replies(&format!("TTL {key} => ~1100"));
    }
    client
        .assert_replies("SADD tag:old b\nSET tag:long v EX 5000\nAPPEND tag:long v\nSADD seen:1 b")
        .wait_until_idle();
    client.assert_replies(
        "TTL tag:old => ~1100\nTTL tag:idle => -1\nTTL tag:long => ~5000\nTTL seen:1 => ~50",
    );
}

#[test]
fn renew_extends_a_shorter_ttl_and_an_idle_key_expires() {
    let (_server, mut client) = Server::start_with_rules("tag:* repair ttl 4s type set renew");
    let commands = ["TIME", "SADD tag:1 a", "EXPIRE tag:1 2"];
    let start_time = client.run_pipeline(&commands.map(split_args))[0].get_items();
    let start_ms = start_time[0].to_text().parse::<i64>().unwrap() * 1_000;
    let deadline_ms = client.wait_until_idle().run_command("PEXPIRETIME tag:1").as_integer();
    assert!(deadline_ms >= start_ms + 4_000, "{deadline_ms} after {start_ms}");
    assert_eq!(client.get_module_stat("renewed"), 1);
    wait_until("the key expires", || client.run_command("EXISTS tag:1").matches_pattern("0"));
}

/// An update may rely on a deadline that an earlier update has read.
#[test]
fn update_renews_a_key_whose_deadline_changed_since_the_last_update() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1000 renew");
    let payload = client.assert_replies("SET source 1").run_command("DUMP source").to_bytes();
    let changes = [
        "SET _ 1 EX 1001",
        "SET _ 1 EX 1001 GET",
        "SETEX _ 1001 1",
        "SAFE.SET _ 1 EX 1001",
        "MSETEX 2 other 1 _ 1 EX 1001",
        "INCREX _ EX 1001",
        "GETEX _ EX 1001",
        "EXPIRE _ 1001",
        "EXPIRE _ 1001 LT",
        "MULTI\nEXPIRE _ 1001\nEXEC",
        "EVAL \"redis.call('EXPIRE', KEYS[1], 1001)\" 1 _",
        "SET source 1 EX 1001\nRENAME source _",
        "SET source 1 EX 1001\nCOPY source _ REPLACE",
        "DEL _\nSELECT 1\nSET _ 1 EX 1001\nMOVE _ 0\nSELECT 0",
        "DEL _\nINCR _\nEXPIRE _ 1001",
    ];
    let keys: Vec<_> = (0..=changes.len()).map(|index| format!("k:{index}")).collect();
    for (index, key) in keys.iter().enumerate() {
        client.assert_replies(&format!("SET {key} 1 EX 5000\nINCR {key}\nINCR {key}"));
        match changes.get(index) {
            Some(change) => _ = client.assert_replies(&change.replace('_', key)),
            None => {
                let args = [b"RESTORE", key.as_bytes(), b"1001000", &payload, b"REPLACE"];
                assert!(!client.run_args(&args).is_error());
            }
        }
    }
    sleep_ms(1_010);
    for key in &keys {
        client.assert_replies(&format!("INCR {key}"));
    }
    client.wait_until_idle();
    for key in &keys {
        client.assert_replies(&format!("TTL {key} => ~1100"));
    }
}

#[test]
fn update_renews_a_key_whose_deadline_a_paused_command_has_changed() {
    let (server, mut client) = Server::start_with_rules("k repair ttl 1000 renew");
    let (mut update_client, mut expire_client) = (server.connect(), server.connect());
    client.assert_replies("SET k 1 EX 5000\nCLIENT PAUSE 600000 WRITE");
    update_client.send_command("INCR k");
    update_client.send_command("INCR k");
    wait_until("the pause blocks INCR", || client.get_info_number("blocked_clients") == 1);
    expire_client.send_command("EXPIRE k 1001");
    wait_until("the pause blocks EXPIRE", || client.get_info_number("blocked_clients") == 2);
    client.assert_replies("CLIENT UNPAUSE");
    let replies =
        [update_client.read_reply(), update_client.read_reply(), expire_client.read_reply()];
    assert_eq!(replies.map(|reply| reply.as_integer()), [2, 3, 1]);
    sleep_ms(1_010);
    client.assert_replies("INCR k").wait_until_idle().assert_replies("TTL k => ~1100");
}

#[test]
fn update_renews_a_key_that_a_transaction_has_imported() {
    // Valkey 9.0 raises no safe event for the import if it has several databases.
    let has_databases = get_server_version().valkey_version >= Some((9, 0));
    let config = if has_databases { "cluster-databases 2" } else { "" };
    let builder = ServerBuilder::with_rules("k repair ttl 1000 renew").with_config(config);
    let [node] = start_cluster([builder], 1);
    let (mut client, mut import_client) = (node.connect(), node.connect());
    let payload = client.assert_replies("SET k 1 EX 5000").run_command("DUMP k").to_bytes();
    import_client.assert_replies("MULTI");
    import_client.run_args(&[b"RESTORE-ASKING", &b"k"[..], b"500000", &payload, b"REPLACE"]);
    client.assert_replies("INCR k");
    import_client.assert_replies("EXEC => [OK]");
    client.assert_replies("INCR k => 2").wait_until_idle().assert_replies("TTL k => ~1100");
}

#[test]
fn frequently_written_key_replicates_one_renewal() {
    let (server, mut client) =
        Server::start_with_rules("tag:* repair ttl 1h type set grace 0 renew");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    for round in 0..20 {
        client.populate_keys(50, &format!("SADD tag:1 {round}-%")).wait_until_idle();
    }
    assert_eq!(
        stream.take_commands().iter().filter(|command| command.starts_with("PEXPIREAT")).count(),
        1
    );
}

const RENEW_COMMAND: &str = "SAFE.POLICY SET k repair ttl 1h type any renew";

/// Creates a key with `ttl_ms` left under a rule that renews to an hour.
fn create_expiring_key(client: &mut Client, create_command: &str, ttl_ms: u32) {
    client
        .assert_replies(&format!(
            "SAFE.POLICY LOAD \"\"\nDEL k\n{create_command}\nPEXPIRE k {ttl_ms}"
        ))
        .wait_until_idle();
    client.assert_replies(RENEW_COMMAND);
}

/// As `create_expiring_key` for a set, and runs `commands` in the same pipeline, so that a short
/// `ttl_ms` cannot elapse before them.
fn run_on_expiring_set(client: &mut Client, ttl_ms: u32, commands: &[&str]) {
    client.assert_replies("SAFE.POLICY LOAD \"\"\nDEL k\nSADD k a").wait_until_idle();
    let expire_command = format!("PEXPIRE k {ttl_ms}");
    client.assert_pipeline_succeeds(&[&[&expire_command, RENEW_COMMAND], commands].concat());
}

#[test]
fn no_op_write_renews_and_read_does_not() {
    let (server, mut client) = Server::start_with_rules("");
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&server);
    let mut cases = vec![
        ("SADD k a", "SADD k a", "SCARD k"),
        ("SADD k a", "SREM k b", "SRANDMEMBER k"),
        ("SADD k a", "SUNIONSTORE other k", "SUNION k"),
        ("SADD k a", "MULTI\nSADD k a\nEXEC", "OBJECT ENCODING k"),
        ("SADD k a", "EVAL \"return redis.call('SADD', 'k', 'a')\" 0", "DUMP k"),
        ("ZADD k 1 a", "ZADD k 1 a", "ZRANK k a"),
        ("HSET k f v", "HSETNX k f w", "HLEN k"),
        ("SET k a", "SET k b NX EX 9999", "STRLEN k"),
        ("SET k a", "SET k b IFEQ x KEEPTTL", "DIGEST k"),
        ("SET k a", "DELEX k IFEQ x", "STR.INSPECT k"),
        ("SET k a", "SAFE.SET k b NX KEEPTTL", "GETRANGE k 0 0"),
        ("PFADD k a", "PFADD k a", "PFCOUNT k"),
        ("XGROUP CREATE k g $ MKSTREAM", "XREADGROUP GROUP g c STREAMS k >", "XINFO STREAM k"),
        ("XGROUP CREATE k g $ MKSTREAM", "XGROUP DESTROY k other", "XREAD STREAMS k 0"),
    ];
    for (command, case) in [
        ("ARSET", ("ARSET k 0 a", "ARSET k 1 b", "ARGET k 0")),
        ("VADD", ("VADD k VALUES 2 1 1 a", "VADD k VALUES 2 1 2 b", "VCARD k")),
    ] {
        cases.extend(
            (!client.run_command(&format!("COMMAND INFO {command}")).matches_pattern("[nil]"))
                .then_some(case),
        );
    }
    for (index, (create_command, write_command, read_command)) in cases.into_iter().enumerate() {
        // Replication of a repeated renewal is delayed, so each case uses its own database.
        create_expiring_key(
            client.assert_replies(&format!("SELECT {index}")),
            create_command,
            100_000,
        );
        client.assert_replies(read_command).wait_until_idle().assert_replies("TTL k => ~100");
        let ttl = client.assert_replies(write_command).wait_until_idle().run_command("TTL k");
        assert!(client.matches_ttl(&ttl, 3960), "{write_command} left a TTL of {ttl}");
        replica.wait_until_synced_with(&server);
        replica.connect().assert_replies(&format!("SELECT {index}\nTTL k => ~3960"));
    }
}

#[test]
fn renamed_or_unlisted_command_renews() {
    for config in
        ["rename-command SADD add", "rename-command SADD add\nrename-command COMMAND \"\""]
    {
        let (_server, mut client) =
            ServerBuilder::with_rules("").with_config(config).start_and_connect();
        create_expiring_key(&mut client, "add k a", 100_000);
        client.assert_replies("add k a => 0").wait_until_idle().assert_replies("TTL k => ~3960");
    }
}

#[test]
fn write_without_an_event_sets_no_first_ttl() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        "SADD k a\nSAFE.POLICY SET k repair ttl 1h type any grace 0 renew\nSADD k a => 0",
    );
    client.wait_until_idle().assert_replies("TTL k => -1");
}

#[test]
fn key_is_renewed_after_a_pause_or_stall_longer_than_the_old_ttl() {
    let (server, mut client) = Server::start_with_rules("");
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&server);
    let (pause_command, stall_command) = ("CLIENT PAUSE 600000 WRITE", "DEBUG SLEEP 1.2");
    for (commands, old_ttl_ms) in [
        (["SADD k b", "PING", pause_command], 1_000),
        (["SADD k a", "PING", pause_command], 1_000),
        (["SADD k b", "PEXPIRE k 1000", pause_command], 9_000_000),
        (["SET k v PX 1000", "PING", pause_command], 9_000_000),
        (["SADD k b", "PING", stall_command], 1_000),
        (["SADD k b", "PEXPIRE k 1000", stall_command], 9_000_000),
        (["SET k v PX 1000", "PING", stall_command], 9_000_000),
    ] {
        run_on_expiring_set(&mut client, old_ttl_ms, &commands);
        if commands[2] == pause_command {
            sleep_ms(1_200);
        }
        let ttl = client.assert_replies("CLIENT UNPAUSE").wait_until_idle().run_command("TTL k");
        assert!(client.matches_ttl(&ttl, 3960), "{commands:?} left a TTL of {ttl}");
        replica.wait_until_synced_with(&server);
        replica.connect().assert_replies("TTL k => ~3960");
    }
}

#[test]
fn write_before_a_pause_renews_the_key_on_the_promoted_replica() {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    run_on_expiring_set(&mut client, 2_000, &["SADD k b", "CLIENT PAUSE 600000 WRITE"]);
    replica.wait_until_synced_with(&primary);
    sleep_ms(2_200);
    replica_client
        .assert_replies("REPLICAOF NO ONE")
        .wait_until_idle()
        .assert_replies("TTL k => ~3960\nSCARD k => 2");
}

#[test]
fn extension_is_replicated_after_a_rename_or_rule_deletion() {
    let (server, mut client) = Server::start_with_rules("");
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&server);
    for (command, key) in [
        ("SAFE.POLICY DEL k", "k"),
        ("RENAME k renamed", "renamed"),
        // The second renewal of one name is not delayed either.
        ("RENAME k renamed", "renamed"),
        ("RENAME k uncovered", "uncovered"),
        ("COPY k copied", "copied"),
    ] {
        create_expiring_key(&mut client, "SADD k a", 100_000);
        client.assert_replies("SAFE.POLICY SET renamed repair ttl 1h type set renew");
        client.run_pipeline(&["SADD k b", command].map(split_args));
        let mut replica_client = replica.connect();
        wait_until("the replica has the renewal", || {
            replica_client.run_command(&format!("TTL {key}")).as_integer() > 3_000
        });
        client.assert_replies(&format!("DEL {key}"));
        replica.wait_until_synced_with(&server);
    }
}

#[test]
fn consumer_group_read_sets_no_first_ttl() {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    client.assert_replies(
        "XADD k 1 f v\nXADD k 2 f v\nXGROUP CREATE k g 0
        SAFE.POLICY SET k repair ttl 1h type stream grace 0 renew
        XREADGROUP GROUP g first COUNT 1 STREAMS k >
        XREADGROUP GROUP g second NOACK STREAMS k >
        XAUTOCLAIM k g third 0 0",
    );
    client.wait_until_idle().assert_replies("TTL k => -1");
    replica.wait_until_synced_with(&primary);
    replica_client
        .assert_replies("REPLICAOF NO ONE")
        .wait_until_idle()
        .assert_replies("TTL k => -1");
}

#[test]
fn promoted_replica_does_not_renew_idle_keys() {
    let (primary, mut client) =
        Server::start_with_rules("k:* repair ttl 1h max 1h type set grace 0 renew");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    client.populate_keys(50, "SADD k:% a").wait_until_idle();
    sleep_ms(20);
    client.populate_keys(20, "SADD k:% b").wait_until_idle();
    replica.wait_until_synced_with(&primary);
    let deadline = replica_client.wait_until_idle().run_command("PEXPIRETIME k:0");
    replica_client.assert_replies("REPLICAOF NO ONE").wait_until_idle();
    assert_eq!(
        (replica_client.run_command("PEXPIRETIME k:0"), replica_client.get_module_stat("renewed")),
        (deadline, 0)
    );
}
