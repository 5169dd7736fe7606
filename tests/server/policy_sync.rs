//! Replication of the policy from a primary to its replicas.

use std::io::Write;

use safestr_testkit::*;

const STALE_RULES: &str = "t:* repair ttl 8h grace 0 sweep";

fn get_digest(server: &Server) -> String {
    server.connect().get_policy_digest()
}

fn get_policy_source(server: &Server) -> String {
    server.connect().get_info_field("safestr", "safestr_policy_from").unwrap()
}

#[track_caller]
fn wait_until_policy_synced(replica: &Server, primary: &Server) {
    wait_until("the replica has the rules", || {
        get_digest(replica) == get_digest(primary) && get_policy_source(replica) == "primary"
    });
}

#[test]
fn policy_change_replicates_in_order_with_writes_and_is_not_in_the_aof() {
    let (primary, mut client) =
        ServerBuilder::with_rules("").with_config("appendonly yes").start_and_connect();
    let (replica, mut replica_client) = Server::start_with_rules(STALE_RULES);
    replica.replicate_from(&primary);
    wait_until_policy_synced(&replica, &primary);
    let commands = [
        "INCR k:before",
        "SAFE.POLICY SET k:* repair ttl 10m grace 1h; x audit db 2",
        "INCR k:after",
        "MULTI",
        "INCR j:before",
        "SAFE.POLICY SET j:* repair ttl 10m grace 1h",
        "INCR j:after",
        "EXEC",
        "SAFE.POLICY DEL x DB 2",
    ];
    client.run_pipeline(&commands.map(split_args));
    replica.wait_until_synced_with(&primary);
    assert_eq!(
        (get_digest(&replica), get_policy_source(&primary)),
        (get_digest(&primary), "local".into())
    );

    replica_client.assert_replies(
        "SAFE.POLICY LOAD \"\" => OK\nSAFE.POLICY SET a audit => OK\nSAFE.POLICY SET a b => -ERR…",
    );
    assert_eq!(get_digest(&replica), get_digest(&primary));
    replica_client
        .assert_replies("REPLICAOF NO ONE\nSAFE.POLICY LOAD \"* repair ttl 10m grace 0\"")
        .wait_until_idle();
    replica_client.assert_replies(
        "TTL k:before => -1\nTTL j:before => -1\nTTL k:after => ~600\nTTL j:after => ~600",
    );

    let aof_directory = primary.get_file_path(if get_server_version().redis_version >= (7, 0) {
        "appendonlydir"
    } else {
        ""
    });
    let paths = std::fs::read_dir(aof_directory).unwrap().map(|entry| entry.unwrap().path());
    let aof: Vec<_> = paths
        .filter(|path| path.extension() == Some("aof".as_ref()))
        .flat_map(|path| std::fs::read(path).unwrap())
        .collect();
    let aof = String::from_utf8_lossy(&aof);
    assert!(aof.contains("k:after") && !aof.contains("safestr"));
}

#[test]
fn command_that_triggers_a_policy_sync_is_not_replicated() {
    let (primary, mut client) = ServerBuilder::without_module().start_and_connect();
    let mut stream = ReplicationStream::attach_to_primary(&primary);
    let (replica, _) = Server::start_with_rules("");
    client.assert_replies(&format!(
        "MODULE LOAD {} a:* audit",
        get_module_path(ModuleBuild::Release).display()
    ));
    replica.replicate_from(&primary);
    wait_until_policy_synced(&replica, &primary);
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies("CONFIG SET safestr.policy \"b:* audit\"");
        replica.wait_until_synced_with(&primary);
        assert_eq!(get_digest(&replica), get_digest(&primary));
    }
    replica.connect().assert_replies("CLIENT KILL TYPE master");
    wait_until("the replica has resynchronized partially", || {
        client.get_info_number("sync_partial_ok") == 1
    });
    client.assert_replies("SAFE.POLICY SET c:* audit");
    assert_eq!(stream.take_commands(), [""; 0]);
}

#[test]
fn replaced_rule_is_not_enforced_after_a_failover() {
    let (primary, mut client) = Server::start_with_rules(STALE_RULES);
    let (replica, mut replica_client) = Server::start_with_rules(STALE_RULES);
    replica.replicate_from(&primary);
    client
        .populate_keys(50, "SET t:%:plan v")
        .wait_until_idle()
        .assert_replies("SAFE.POLICY LOAD \"t:*:sess:* repair ttl 8h sweep\"");
    client.populate_keys(50, "PERSIST t:%:plan");
    replica.wait_until_synced_with(&primary);
    assert_eq!(
        replica_client.assert_replies("REPLICAOF NO ONE").wait_until_idle().count_persistent_keys(),
        50
    );
    assert_eq!(
        (get_digest(&replica), get_policy_source(&replica)),
        (get_digest(&primary), "local".into())
    );

    replica_client.assert_replies("SAFE.POLICY SET new:* audit");
    primary.replicate_from(&replica);
    wait_until_policy_synced(&primary, &replica);
}

#[test]
fn restarted_resynced_and_chained_replicas_receive_the_policy() {
    let (primary, mut client) = Server::start_with_rules("a:* audit");
    let (mut replica, _) = ServerBuilder::with_rules(STALE_RULES)
        .with_config(&format!("replicaof 127.0.0.1 {}", primary.port))
        .start_and_connect();
    wait_until_policy_synced(&replica, &primary);

    client.assert_replies("MULTI\nCLIENT KILL TYPE replica\nSAFE.POLICY SET b:* audit\nEXEC");
    wait_until_policy_synced(&replica, &primary);
    assert!(client.get_info_number("sync_partial_ok") > 0);

    replica.kill();
    client.assert_replies("SAFE.POLICY SET c:* audit\nFLUSHALL");
    replica.restart();
    wait_until_policy_synced(&replica, &primary);

    let (intermediate_replica, (chained_replica, _)) =
        (ServerBuilder::without_module().start(), Server::start_with_rules(STALE_RULES));
    intermediate_replica.replicate_from(&primary);
    chained_replica.replicate_from(&intermediate_replica);
    wait_until_policy_synced(&chained_replica, &primary);
    client.assert_replies("CLIENT PAUSE 600000 WRITE\nSAFE.POLICY SET d:* audit\nCLIENT UNPAUSE\nSAFE.POLICY SET e:* audit");
    intermediate_replica.wait_until_synced_with(&primary);
    chained_replica.wait_until_synced_with(&intermediate_replica);
    assert_eq!(get_digest(&chained_replica), get_digest(&primary));
}

/// Longer than the interval at which a busy primary repeats its rules.
const REPEAT_INTERVAL_MS: u64 = 5_500;

#[test]
fn idle_primary_sends_nothing_until_a_chained_replica_joins() {
    std::thread::scope(|scope| {
        for rules in ["", "a:* audit"] {
            scope.spawn(move || {
                let (primary, mut client) = Server::start_with_rules(rules);
                let (intermediate_replica, (chained_replica, _)) = (
                    ServerBuilder::with_rules("").with_config("io-threads 2").start(),
                    Server::start_with_rules(STALE_RULES),
                );
                intermediate_replica.replicate_from(&primary);
                wait_until_policy_synced(&intermediate_replica, &primary);
                // The policy is sent again when the replica is online, and may be repeated once.
                wait_until("the primary has stopped repeating its policy", || {
                    let change_count = client.get_info_number("rdb_changes_since_last_save");
                    sleep_ms(REPEAT_INTERVAL_MS + 1_500);
                    client.get_info_number("rdb_changes_since_last_save") == change_count
                });
                client.assert_replies("BGSAVE");
                wait_until("the snapshot is saved", || {
                    client.get_info_number("rdb_bgsave_in_progress") == 0
                });
                sleep_ms(REPEAT_INTERVAL_MS);
                assert_eq!(client.get_info_number("rdb_changes_since_last_save"), 0, "{rules}");

                // Without rules or a backport, a primary has no command filter to see the request.
                if !rules.is_empty() || client.is_backported("set-ifdeq") {
                    chained_replica.replicate_from(&intermediate_replica);
                    wait_until_policy_synced(&chained_replica, &primary);
                }
            });
        }
    });
}

#[test]
fn replica_chained_to_a_node_without_the_module_receives_the_policy_from_an_idle_primary() {
    let (primary, _) = Server::start_with_rules("a:* audit");
    let (intermediate_replica, (chained_replica, _)) =
        (ServerBuilder::without_module().start(), Server::start_with_rules(STALE_RULES));
    intermediate_replica.replicate_from(&primary);
    sleep_ms(REPEAT_INTERVAL_MS);
    chained_replica.replicate_from(&intermediate_replica);
    wait_until_policy_synced(&chained_replica, &primary);
}

#[test]
fn replica_that_loads_the_module_at_run_time_receives_the_policy() {
    let (primary, mut client) = Server::start_with_rules("");
    let replica = ServerBuilder::without_module().with_config("io-threads 2").start();
    replica.replicate_from(&primary);
    client.assert_replies("SAFE.POLICY SET a:* audit");
    let module_path = get_module_path(ModuleBuild::Release).display();
    replica.connect().assert_replies(&format!("MODULE LOAD {module_path}"));
    wait_until_policy_synced(&replica, &primary);
}

#[test]
fn old_primary_resumes_without_a_full_sync_after_a_switchover() {
    let start_node = || {
        ServerBuilder::with_rules("a:* audit")
            .with_config("repl-ping-replica-period 3600")
            .start_and_connect()
    };
    let ((old_primary, mut client), (new_primary, mut replica_client)) =
        (start_node(), start_node());
    new_primary.replicate_from(&old_primary);
    wait_until_policy_synced(&new_primary, &old_primary);
    client.assert_replies("SET k v");
    new_primary.wait_until_synced_with(&old_primary);
    replica_client.assert_replies("REPLICAOF NO ONE");
    sleep_ms(REPEAT_INTERVAL_MS);
    old_primary.replicate_from(&new_primary);
    assert_eq!(
        (
            replica_client.get_info_number("sync_full"),
            replica_client.get_info_number("sync_partial_ok")
        ),
        (0, 1)
    );
}

#[test]
fn config_rewrite_saves_the_replicated_policy_only_if_it_differs() {
    let (primary, mut client) = Server::start_with_rules("b:* exempt; a:* audit");
    let (mut replica, mut replica_client) = Server::start_with_rules("a:* audit b:* exempt");
    replica.replicate_from(&primary);
    wait_until_policy_synced(&replica, &primary);
    replica_client.assert_replies("CONFIG REWRITE");
    assert!(
        !std::fs::read_to_string(replica.get_file_path("redis.conf"))
            .unwrap()
            .contains("safestr.policy")
    );

    client.assert_replies("SAFE.POLICY DEL a:*");
    wait_until_policy_synced(&replica, &primary);
    replica_client.assert_replies("REPLICAOF NO ONE\nCONFIG REWRITE");
    // Redis 6.2 has no settings for modules.
    let expected = if get_server_version().redis_version >= (7, 0) { 1 } else { 2 };
    assert_eq!(replica.restart().get_module_stat("rules"), expected);
}

#[test]
fn client_cannot_forge_a_policy_message() {
    let forged_message = r#""safestr-policy load\n* repair ttl 1s sweep""#;
    for (builder, expected_source) in [
        (ServerBuilder::without_module(), "local"),
        (ServerBuilder::with_rules("own:* audit"), "primary"),
    ] {
        let (primary, mut client) = builder.start_and_connect();
        let (replica, mut replica_client) = Server::start_with_rules("own:* audit");
        let initial_digest = get_digest(&replica);
        replica.replicate_from(&primary);
        for client in [&mut client, &mut replica_client] {
            client.assert_replies(&format!(
                "PING {forged_message} => {forged_message}\nPUBLISH safestr-policy {forged_message}"
            ));
            client.run_command(&format!("safe.route.ping {forged_message}"));
            client.run_command(&format!(
                "EVAL \"redis.call('PING', ARGV[1]) redis.call('SET', 'k', 1)\" 0 {forged_message}"
            ));
        }
        client.assert_replies(&format!("MULTI\nSET k 2\nPING {forged_message}\nEXEC"));
        replica.wait_until_synced_with(&primary);
        assert_eq!(
            (get_digest(&replica), &*get_policy_source(&replica)),
            (initial_digest, expected_source)
        );
    }
}

/// A relay forwards a real primary's stream to the replica, and the test injects messages into it.
#[test]
fn unparsable_policy_message_clears_the_replica_policy() {
    // A diskless sync may use a second connection, and this relay forwards only one.
    let primary = ServerBuilder::without_module().with_config("repl-diskless-sync no").start();
    let (replica, mut replica_client) = Server::start_with_rules(STALE_RULES);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    replica_client
        .assert_replies(&format!("REPLICAOF 127.0.0.1 {}", listener.local_addr().unwrap().port()));
    let (mut replica_socket, primary_socket) = (
        listener.accept().unwrap().0,
        std::net::TcpStream::connect(("127.0.0.1", primary.port)).unwrap(),
    );
    for (mut source, mut sink) in
        [(&replica_socket, &primary_socket), (&primary_socket, &replica_socket)]
            .map(|(source, sink)| (source.try_clone().unwrap(), sink.try_clone().unwrap()))
    {
        std::thread::spawn(move || std::io::copy(&mut source, &mut sink));
    }
    replica.wait_until_synced_with(&primary);
    for (message, expected_rule_count) in [
        ("load\na:* repair ttl 1h sparkle", 0),
        ("set\nb:* audit", 0),
        ("load\na:* audit; b:* audit", 2),
        ("load-2\nwhatever", 0),
    ] {
        let get_ping_stats =
            |client: &mut Client| client.get_info_field("commandstats", "cmdstat_safe.route.ping");
        let initial_stats = get_ping_stats(&mut replica_client);
        replica_socket
            .write_all(
                &redis::cmd("PING").arg(format!("safestr-policy {message}")).get_packed_command(),
            )
            .unwrap();
        wait_until("the replica has run the PING", || {
            get_ping_stats(&mut replica_client) != initial_stats
        });
        assert_eq!(replica_client.get_module_stat("rules"), expected_rule_count, "{message}");
    }
    assert_eq!(replica.read_log().matches("cannot use the primary's rules").count(), 2);
}

#[test]
fn cluster_keeps_its_policy_through_a_failover_and_syncs_a_restarted_node() {
    let [primary, mut replica] =
        start_cluster([(); 2].map(|()| ServerBuilder::with_rules(STALE_RULES)), 1);
    let mut client = primary.connect();
    replica
        .connect()
        .assert_replies(&format!("CLUSTER REPLICATE {}", primary.get_cluster_node_id()));
    wait_until_policy_synced(&replica, &primary);

    // The replica's snapshot has a key that `STALE_RULES` would sweep.
    client.assert_replies("SAFE.POLICY LOAD \"\"\nSET t:1 v");
    replica.wait_until_synced_with(&primary);
    replica.connect().assert_replies("SAVE");
    replica.kill();
    client.assert_replies("SAFE.POLICY LOAD \"k:* reject ttl 1h\"");
    let mut replica_client = replica.restart();
    wait_until_policy_synced(&replica, &primary);
    replica.wait_until_synced_with(&primary);
    replica_client.assert_replies("CLUSTER FAILOVER TAKEOVER");
    wait_until("the promoted replica enforces the rule", || {
        replica_client.run_command("SET k:1 v").matches_pattern("-TTLPOLICY…")
    });
    replica_client.wait_until_idle().assert_replies("TTL t:1 => -1\nSAFE.POLICY SET more:* audit");
    wait_until_policy_synced(&primary, &replica);
    assert!(
        !(primary.read_log() + &replica.read_log()).contains("CRITICAL"),
        "{}",
        replica.read_log()
    );
}

#[test]
fn replica_queues_no_key_that_its_primary_ignores() {
    let (primary, mut client) = Server::start_with_rules("");
    let (replica, mut replica_client) = Server::start_with_rules("");
    replica.replicate_from(&primary);
    client.assert_replies("MSET k:float 1.5 k:plain 1 k:scripted 1");
    client.assert_replies("SAFE.POLICY SET k:* repair ttl 1h type any grace 50ms");
    client.assert_replies("INCRBYFLOAT k:float 1\nINCR k:plain");
    client.assert_replies(
        "EVAL \"redis.call('INCR', KEYS[1]) redis.call('INCR', KEYS[1])\" 1 k:scripted",
    );
    if get_server_version().has_field_ttls() {
        client.assert_replies("MULTI\nHSET k:hash f v\nHEXPIRE k:hash 9000 FIELDS 1 f\nEXEC");
    }
    let persistent_count = client.wait_until_idle().count_persistent_keys();
    replica.wait_until_synced_with(&primary);
    assert_eq!(
        replica_client
            .wait_until_idle()
            .assert_replies("REPLICAOF NO ONE")
            .wait_until_idle()
            .count_persistent_keys(),
        persistent_count
    );
}
