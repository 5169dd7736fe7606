//! Replicas, failover and pauses.

use safestr_testkit::*;

const LONG_GRACE_RULE: &str = "k:* repair ttl 10m grace 1h";
const NO_GRACE_RULE: &str = "k:* repair ttl 10m grace 0";

#[test]
fn every_replica_converges_to_the_primary_data() {
    let (primary, mut client) = Server::start_with_rules(
        "k:* repair ttl 10m max 1h type any grace 0; no:* reject ttl 5m grace 0",
    );
    let other_rules = "* reject ttl 1m max 2m type any grace 0 sweep";
    let replicas = [
        ServerBuilder::with_rules(NO_GRACE_RULE),
        ServerBuilder::with_rules(other_rules).with_config("replica-read-only no"),
        ServerBuilder::without_module(),
    ]
    .map(ServerBuilder::start);
    replicas.iter().for_each(|replica| replica.replicate_from(&primary));

    client.populate_keys(300, "INCR k:n%").populate_keys(300, "SET k:s% v").populate_keys(50, "SET free% v").assert_replies(
        r#"SETEX k:long 99999 v
        HSET k:hash f v
        PERSIST k:s1
        SET free1 w IFEQ v
        SAFE.SET k:safe v IFNE x
        MSETEX 2 k:a 1 free2 2 EX 999
        INCREX free:f BYFLOAT 0.1 EX 999
        DELEX free3 IFNE x
        MULTI
        MSET no:1 1 no:2 2
        SET no:3 v PXAT 1
        SET k:past v PXAT 1
        EXEC
        EVAL "redis.call('SET', 'no:4', 'v') redis.call('SAFE.SET', 'k:5', 'v') redis.call('INCREX', 'k:6')" 0
        COPY free4 k:copy DB 3
        MOVE k:s2 4
        SET after-move v
        EXISTS no:3 k:past => 0"#,
    );
    let digest = client.wait_until_idle().run_command("DEBUG DIGEST");
    let deadline_script = r#"EVAL "local t = redis.call('TIME') return t[1] * 1000 + t[2] / 1000 + redis.call('PTTL', 'k:n7')" 0"#;
    for replica in &replicas {
        replica.wait_until_synced_with(&primary);
        assert_eq!(replica.connect().run_command("DEBUG DIGEST"), digest);
        assert!(
            replica
                .connect()
                .run_command(deadline_script)
                .as_integer()
                .abs_diff(client.run_command(deadline_script).as_integer())
                < 100
        );
    }
    replicas[0].connect().wait_until_idle();
}

/// Only the primary is given the rule, whose grace outlasts the failover.
fn start_pair_with_keys_in_grace() -> (Server, Server) {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    client.assert_replies(&format!("SET k:old v\nSAFE.POLICY SET {LONG_GRACE_RULE}"));
    replica.replicate_from(&primary);
    client.assert_replies(
        "INCR k:new\nSET tmp v\nRENAME tmp k:renamed\nINCR k:fine\nEXPIRE k:fine 99",
    );
    replica.wait_until_synced_with(&primary);
    sleep_ms(50);
    wait_until("two keys are in grace", || {
        replica_client.assert_replies("TTL k:new => -1").get_module_stat("pending") == 2
    });
    (primary, replica)
}

fn assert_repairs_after_promotion(replica: &Server) {
    // Sentinel closes every connection when it promotes.
    let query_role = || replica.connect().try_run_args(&["ROLE"]);
    wait_until("the replica is promoted", || {
        query_role().is_ok_and(|role| role.matches_pattern("[\"master\"…"))
    });
    let mut client = replica.connect();
    assert_eq!((client.get_module_stat("rules"), client.get_module_stat("pending")), (1, 2));
    client
        .assert_replies(&format!("SAFE.POLICY SET {NO_GRACE_RULE}"))
        .wait_until_idle()
        .assert_replies(
            "TTL k:new => ~600\nTTL k:renamed => ~600\nTTL k:fine => ~99\nTTL k:old => -1",
        );
}

#[test]
fn keys_in_grace_are_repaired_after_replicaof_no_one() {
    let (_primary, replica) = start_pair_with_keys_in_grace();
    replica.connect().assert_replies("REPLICAOF NO ONE");
    assert_repairs_after_promotion(&replica);
}

#[test]
fn keys_in_grace_are_repaired_after_failover() {
    let (primary, replica) = start_pair_with_keys_in_grace();
    let mut client = primary.connect();
    wait_until("the replica is online", || client.run_command("FAILOVER").matches_pattern("OK"));
    assert_repairs_after_promotion(&replica);
    primary.wait_until_synced_with(&replica);
    assert_eq!(client.run_command("DEBUG DIGEST"), replica.connect().run_command("DEBUG DIGEST"));
    client.assert_replies("SAFE.POLICY LIST => …\"grace\", \"0s\"…");
}

#[test]
fn keys_in_grace_are_repaired_after_sentinel_failover() {
    let (mut primary, replica) = start_pair_with_keys_in_grace();
    let config = format!("sentinel monitor m 127.0.0.1 {} 1", primary.port);
    let (_sentinel, mut client) = ServerBuilder::from_program(get_server_path())
        .with_config(&config)
        .with_sentinel_mode()
        .start_and_connect();
    wait_until("Sentinel lists the replica", || {
        client.run_command("SENTINEL REPLICAS m").matches_pattern(r#"…"master-link-status", "ok"…"#)
    });
    primary.kill();
    // A short `down-after-milliseconds` could also mark the replica as down, and abort the failover.
    client.assert_replies("SENTINEL FAILOVER m");
    assert_repairs_after_promotion(&replica);
}

#[test]
fn grace_restarts_on_a_promoted_replica() {
    let (primary, mut client) = Server::start_with_rules("k:* repair ttl 1h grace 1500ms");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    client.run_pipeline(
        &["INCR k:own", "INCR k:leaked", "CLIENT PAUSE 600000 WRITE"].map(split_args),
    );
    replica.wait_until_synced_with(&primary);
    sleep_ms(2_000);
    // The server times `WAIT`, so a delay of this thread consumes no grace.
    let replies = replica_client.run_pipeline(
        &["REPLICAOF NO ONE", "WAIT 1 100", "EXPIRE k:own 2592000 NX"].map(split_args),
    );
    assert_eq!(format!("{replies:?}"), "[OK, 0, 1]");
    replica_client.wait_until_idle().assert_replies("TTL k:own => ~2592000\nTTL k:leaked => ~3600");
}

#[test]
fn overwritten_key_is_repaired_after_a_failover_within_grace() {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    client
        .assert_replies("SELECT 2")
        .populate_keys(3_000, "SET k:% old")
        .assert_replies(&format!("SAFE.POLICY SET {LONG_GRACE_RULE}"));
    client.assert_replies("SET k:0 v KEEPTTL\nMULTI\nMSET k:1 v k:2 v\nEXEC");
    client.assert_replies("EVAL \"for n = 3, 2999 do redis.call('SET', 'k:' .. n, 'v') end\" 0");
    replica.wait_until_synced_with(&primary);
    replica_client
        .assert_replies(&format!("REPLICAOF NO ONE\nSAFE.POLICY SET {NO_GRACE_RULE}"))
        .wait_until_idle();
    assert_eq!(replica_client.get_module_stat("repaired"), 3_000);
}

/// A replica receives `INCRBYFLOAT` as `SET … KEEPTTL`.
#[test]
fn failover_sets_no_ttl_on_a_key_that_the_primary_updated_in_place() {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    let long_name = format!("k:{}", "x".repeat(300));
    client
        .populate_keys(33_000, "SET k:% 1")
        .assert_replies(&format!("SET {long_name} 1\nSET k:early 1"));
    client.assert_replies(&format!(
        "MULTI\nINCRBYFLOAT k:early 1\nSAFE.POLICY SET {NO_GRACE_RULE}\nINCRBYFLOAT k:early 1\nEXEC"
    ));
    client.assert_replies("MULTI").populate_keys(33_000, "INCRBYFLOAT k:% 1.5");
    let persistent_count = client
        .assert_replies(&format!("INCRBYFLOAT {long_name} 1\nEXEC"))
        .wait_until_idle()
        .count_persistent_keys();
    assert_eq!(persistent_count, if get_server_version().has_new_key_event() { 33_002 } else { 0 });
    replica.wait_until_synced_with(&primary);
    assert_eq!(
        replica_client.assert_replies("REPLICAOF NO ONE").wait_until_idle().count_persistent_keys(),
        persistent_count
    );
}

#[test]
fn module_writes_nothing_during_a_pause() {
    let (server, mut client) = Server::start_with_rules("");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    client.assert_replies(&format!(
        "SET s:old v\nSAFE.POLICY SET {LONG_GRACE_RULE} no:* reject ttl 1m\nINCR k:1"
    ));
    stream.take_commands();
    client.assert_replies(&format!(
        "CLIENT PAUSE 600000 WRITE\nSAFE.POLICY SET {NO_GRACE_RULE} s:* repair ttl 1m sweep"
    ));

    // Redis 6.2 and 7.0 run the filter on these commands again when the pause ends.
    let paused_clients =
        ["SET k:2 v", "SET no:1 v", "MSET no:1 v", "SET k:3 v IFNE x"].map(|command| {
            let mut client = server.connect();
            client.send_command(command);
            client
        });
    sleep_ms(300);
    client.assert_replies("TTL k:1 => -1\nTTL s:old => -1\nSAFE.AUDIT\nCLIENT UNPAUSE");
    let replies = paused_clients.map(|mut client| client.read_reply().to_string()[..2].to_string());
    assert_eq!(replies, ["OK", "-T", "-T", "OK"]);
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
    assert_eq!(stream.take_commands().len(), 6);
}

#[test]
fn lookup_does_not_delete_an_expired_key_on_a_writable_replica() {
    let (primary, mut client) = ServerBuilder::without_module().start_and_connect();
    let builder =
        ServerBuilder::with_rules("k:* audit max 1d grace 1h").with_config("replica-read-only no");
    let (replica, mut replica_client) = builder.start_and_connect();
    replica.replicate_from(&primary);
    client.assert_replies("DEBUG SET-ACTIVE-EXPIRE 0\nMULTI\nINCR k:1\nPEXPIRE k:1 500\nEXEC");
    replica.wait_until_synced_with(&primary);
    sleep_ms(600);
    replica_client
        .assert_replies("SAFE.POLICY SET k:* audit max 1d grace 0")
        .wait_until_idle()
        .assert_replies("DBSIZE => 1");
}

#[test]
fn writable_replica_treats_backported_forms_as_builtin_commands() {
    let primary = ServerBuilder::without_module().start();
    let builder =
        ServerBuilder::with_rules("k:* reject ttl 10m grace 0").with_config("replica-read-only no");
    let (replica, mut client) = builder.start_and_connect();
    replica.replicate_from(&primary);
    client.assert_replies(
        "SET k:1 v => OK\nSET k:2 v IFNE x => OK\nMSETEX 1 k:3 v => 1\nSAFE.SET k:4 v => -TTLPOLICY…",
    );
    assert_eq!(client.count_persistent_keys(), 3);
    assert_eq!(
        client.assert_replies("REPLICAOF NO ONE").wait_until_idle().count_persistent_keys(),
        0
    );
}

#[test]
fn full_sync_is_not_tracked_as_a_write() {
    for diskless_load in ["disabled", "swapdb"] {
        let (primary, mut client) = Server::start_with_rules("");
        let builder = ServerBuilder::with_rules(LONG_GRACE_RULE)
            .with_config(&format!("repl-diskless-load {diskless_load}"));
        let (replica, mut replica_client) = builder.start_and_connect();
        client.assert_replies("CONFIG SET repl-diskless-sync yes\nSET k:1 old");
        replica_client.assert_replies("INCR k:1");
        replica.replicate_from(&primary);
        replica_client
            .assert_replies(&format!("REPLICAOF NO ONE\nSAFE.POLICY SET {NO_GRACE_RULE}"))
            .wait_until_idle()
            .assert_replies("TTL k:1 => -1");
        assert!(!replica.read_log().contains("Skipping diskless-load"));
    }
}

/// A tool that replays the stream into a cluster cannot apply a transaction across slots.
#[test]
fn repairs_are_replicated_outside_transactions() {
    let (server, mut client) = Server::start_with_rules("");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    client
        .populate_keys(300, "SET k:old% v")
        .assert_replies(&format!("SAFE.POLICY SET {LONG_GRACE_RULE}"))
        .populate_keys(300, "INCR k:%");
    stream.take_commands();
    client.assert_replies(&format!("SAFE.POLICY SET {NO_GRACE_RULE} sweep")).wait_until_idle();
    let commands = stream.take_commands_with_transactions();
    let is_repair = |command: &String| command.starts_with("PEXPIREAT");
    assert_eq!(commands.iter().filter(|command| is_repair(command)).count(), 600);
    let transactions = commands.split(|command| command == "MULTI").skip(1);
    assert!(transactions.into_iter().all(|transaction| {
        !transaction.iter().take_while(|command| *command != "EXEC").any(is_repair)
    }));
}

/// The replica allows 5 s for the primary's repairs, so the queue is small enough to overflow with
/// few keys.
#[test]
fn replica_drops_no_key_that_its_primary_repairs() {
    let start_node = || {
        ServerBuilder::with_rules("k:* repair ttl 10m grace 500ms")
            .with_config("maxmemory 8mb")
            .start()
    };
    let (primary, replica) = (start_node(), start_node());
    replica.replicate_from(&primary);
    let mut client = primary.connect();
    client
        .assert_replies("EVAL \"for n = 1, 25000 do redis.call('INCR', 'k:' .. n) end\" 0")
        .wait_until_idle();
    assert!(client.get_module_stat("early") > 0 && client.count_persistent_keys() == 0);
    replica.wait_until_synced_with(&primary);
    let mut replica_client = replica.connect();
    replica_client
        .wait_until_idle()
        .assert_replies("REPLICAOF NO ONE\nINCR k:new")
        .wait_until_idle();
    assert_eq!(
        (replica_client.get_module_stat("dropped"), replica_client.count_persistent_keys()),
        (0, 0)
    );
}
