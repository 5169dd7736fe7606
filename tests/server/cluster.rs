//! A cluster of three shards.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use safestr_testkit::*;

const RULES: &str = "*:no:* reject ttl 1h grace 20ms; *:fix:* repair ttl 1h grace 20ms";
/// The slot of `{cv}`, initially on the first shard. It is low because redis-cli also reshards
/// every slot below it. `{a}` is on the third shard.
const MIGRATED_SLOT: u32 = 40;

struct Cluster {
    nodes: [Server; 3],
}

impl Cluster {
    fn start() -> Self {
        Self::start_with_config("")
    }

    fn start_with_config(config: &str) -> Self {
        let builders = [(); 3].map(|()| ServerBuilder::with_rules("").with_config(config));
        Self { nodes: start_cluster(builders, 3) }
    }

    fn get_address(&self, shard: usize) -> String {
        self.nodes[shard].get_address()
    }

    fn get_node_id(&self, shard: usize) -> String {
        self.nodes[shard].get_cluster_node_id()
    }

    fn run_cluster_manager(&self, arguments: &str) {
        let output = Command::new(get_redis_cli_path())
            .arg("--cluster")
            .args(arguments.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }

    fn set_rules_on_all_nodes(&self, rules: &str) {
        self.run_cluster_manager(&format!("call {} SAFE.POLICY SET {rules}", self.get_address(0)));
    }

    /// Follows redirections, as a cluster client does.
    fn run_with_redirects(&self, clients: &mut [Client], command: &str) -> Reply {
        let mut reply = clients[0].run_command(command);
        while reply.matches_pattern("-MOVED…")
            || reply.matches_pattern("-ASK…")
            || reply.matches_pattern("-TRYAGAIN…")
        {
            let text = reply.to_string();
            let shard = (0..3).find(|&shard| text.ends_with(&self.get_address(shard))).unwrap_or(0);
            if reply.matches_pattern("-ASK…") {
                clients[shard].assert_replies("ASKING");
            }
            reply = clients[shard].run_command(command);
        }
        reply
    }

    /// Runs `run_resharding`, which moves `SLOT` to the second shard, while a client writes to that slot.
    /// Asserts that no key is lost or changed.
    fn reshard_under_load(&self, run_resharding: impl FnOnce()) {
        let connect_to_all_nodes = || self.nodes.iter().map(Server::connect).collect::<Vec<_>>();
        let mut clients = connect_to_all_nodes();
        clients[0]
            .populate_keys(2_000, "SET {cv}:no:old% v")
            .populate_keys(2_000, "SET {cv}:fix:old% v");
        self.set_rules_on_all_nodes(RULES);

        let should_stop = AtomicBool::new(false);
        let round_count = std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let mut clients = connect_to_all_nodes();
                let mut run_round = |round_number: &i64| {
                    for (command, expected) in [
                        (format!("SET {{cv}}:no:x{round_number} v"), "-TTLPOLICY…"),
                        (format!("SET {{cv}}:no:a{round_number} v IFNE x EX 999"), "OK"),
                        (format!("SET {{cv}}:fix:b{round_number} v"), "OK"),
                        (format!("INCR {{cv}}:fix:c{round_number}"), "1"),
                        (format!("INCR other{round_number}:fix:c"), "1"),
                    ] {
                        let reply = self.run_with_redirects(&mut clients, &command);
                        assert!(reply.matches_pattern(expected), "{command}: {reply}");
                    }
                    *round_number < 50 || !should_stop.load(Ordering::Relaxed)
                };
                (1..).find(|round_number| !run_round(round_number)).unwrap()
            });
            sleep_ms(100);
            let reshard_result =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(run_resharding));
            should_stop.store(true, Ordering::Relaxed);
            reshard_result.unwrap();
            writer.join().unwrap()
        });

        clients.iter_mut().for_each(|client| _ = client.wait_until_idle());
        let count_keys = |client: &mut Client, pattern: &str| {
            client.run_command(&format!("KEYS {pattern}")).get_items().len() as i64
        };
        assert_eq!(count_keys(&mut clients[1], "{cv}*"), 4_000 + 3 * round_count);
        assert_eq!(
            clients[1].run_command("SAFE.AUDIT MATCH *old*").format_fields("keys persistent"),
            "4000 4000"
        );
        assert_eq!(
            clients[1]
                .run_command("SAFE.AUDIT MATCH {cv}:no:a*")
                .get_field("persistent")
                .as_integer(),
            0
        );
    }

    /// Migrates `SLOT` atomically. Returns `false` if the server has no atomic slot migration.
    fn migrate_atomically(&self, source_shard: usize, target_shard: usize) -> bool {
        match get_server_version() {
            version if version.valkey_version >= Some((9, 0)) => {
                let command = format!(
                    "CLUSTER MIGRATESLOTS SLOTSRANGE {MIGRATED_SLOT} {MIGRATED_SLOT} NODE {}",
                    self.get_node_id(target_shard)
                );
                self.nodes[source_shard].connect().assert_replies(&command);
            }
            version if version.redis_version >= (8, 4) => {
                self.nodes[target_shard].connect().assert_replies(&format!(
                    "CLUSTER MIGRATION IMPORT {MIGRATED_SLOT} {MIGRATED_SLOT}"
                ));
            }
            _ => return false,
        }
        for (shard, is_redirected) in [(target_shard, false), (source_shard, true)] {
            wait_until("the slot has moved", || {
                self.nodes[shard].connect().run_command("GET {cv}").matches_pattern("-MOVED…")
                    == is_redirected
            });
        }
        true
    }

    fn migrate_key_by_key(&self, source_shard: usize, target_shard: usize) {
        let (mut source, mut target) =
            (self.nodes[source_shard].connect(), self.nodes[target_shard].connect());
        target.assert_replies(&format!(
            "CLUSTER SETSLOT {MIGRATED_SLOT} IMPORTING {}",
            self.get_node_id(source_shard)
        ));
        source.assert_replies(&format!(
            "CLUSTER SETSLOT {MIGRATED_SLOT} MIGRATING {}",
            self.get_node_id(target_shard)
        ));
        wait_until("the slot is empty", || {
            let keys = source
                .run_command(&format!("CLUSTER GETKEYSINSLOT {MIGRATED_SLOT} 100"))
                .get_items();
            let names: Vec<_> = keys.iter().map(Reply::to_text).collect();
            let migrate_command = format!(
                "MIGRATE 127.0.0.1 {} \"\" 0 5000 KEYS {}",
                self.nodes[target_shard].port,
                names.join(" ")
            );
            if !keys.is_empty() {
                source.assert_replies(&migrate_command);
            }
            keys.is_empty()
        });
        for mut client in [target, source] {
            client.assert_replies(&format!(
                "CLUSTER SETSLOT {MIGRATED_SLOT} NODE {}",
                self.get_node_id(target_shard)
            ));
        }
    }
}

#[test]
fn module_commands_are_redirected_like_builtin_commands() {
    let cluster = Cluster::start();
    cluster.set_rules_on_all_nodes(RULES);
    let (mut source, mut target) = (cluster.nodes[0].connect(), cluster.nodes[1].connect());
    let commands = [
        "SET _:no:1 v",
        "SETNX _:no:1 v",
        "PERSIST _:no:1",
        "SET _ 1 IFNE x",
        "SAFE.SET _ 1",
        "DIGEST _",
        "INCREX _",
        "STR.INSPECT _",
        "DELEX _",
    ];
    // Valkey 9.1.0 never redirects its native `MSETEX`.
    let redirects_msetex =
        source.is_backported("msetex") || source.run_command("MSETEX 1 {a} 1").is_error();
    let commands: Vec<_> =
        commands.into_iter().chain(redirects_msetex.then_some("MSETEX 1 _ 1 EX 9")).collect();
    if redirects_msetex {
        source.assert_replies(
            "MSETEX 2 {cv}1 v {a}1 v EX 9 => -CROSSSLOT…
            MSETEX 3 {a}1 v {a}2 v {cv}1 v => -CROSSSLOT…
            MULTI\nSET {cv}1 v\nMSETEX 2 {cv}1 v {a}1 v EX 9 => -CROSSSLOT…\nEXEC => -EXECABORT…",
        );
        cluster.nodes[0].connect_as_user("u", "+@all ~{cv}ok*").assert_replies(
            "MSETEX 2 {cv}ok1 v {cv}ok2 v EX 9 => 1
            MSETEX 3 {cv}ok1 v {cv}ok2 v {cv}1 v => -NOPERM…
            MSETEX 2 {cv}1 v {cv}ok1 v => -NOPERM…",
        );
    }
    for command in &commands {
        source.assert_replies(&format!(
            "{} => -MOVED 15495 {}",
            command.replace('_', "{a}"),
            cluster.get_address(2)
        ));
    }
    source.assert_replies(
        "MSET {cv}:no:1 v {a}1 v => -CROSSSLOT…
        MSETEX 2 {cv}1 {a} {cv}2 {a} EX 9 => 1
        MULTI\nMSET {cv}:no:2 v {cv}3 v\nEXEC => [OK]",
    );

    target.assert_replies(&format!(
        "CLUSTER SETSLOT {MIGRATED_SLOT} IMPORTING {}",
        cluster.get_node_id(0)
    ));
    source.assert_replies(&format!(
        "CLUSTER SETSLOT {MIGRATED_SLOT} MIGRATING {}",
        cluster.get_node_id(1)
    ));
    for command in commands.iter().map(|command| command.replace('_', "{cv}")) {
        source.assert_replies(&format!(
            "{command} => -ASK {MIGRATED_SLOT} {}",
            cluster.get_address(1)
        ));
        let reply = target.assert_replies("ASKING").run_command(&command);
        assert!(!reply.is_error() || reply.matches_pattern("-TTLPOLICY…"), "{command}: {reply}");
    }
    // Neither node has all the keys of these commands, so neither may run them.
    let mut multi_key_commands = vec!["MSET {cv}3 w {cv}:no:9 w"];
    multi_key_commands.extend(redirects_msetex.then_some("MSETEX 2 {cv}3 w {cv}9 w EX 9"));
    for command in multi_key_commands {
        for reply in
            [source.run_command(command), target.assert_replies("ASKING").run_command(command)]
        {
            assert!(
                reply.matches_pattern("-TRYAGAIN…")
                    || reply.matches_pattern("-ASK…")
                    || reply.matches_pattern("-TTLPOLICY…"),
                "{command}: {reply}"
            );
        }
    }
    source.assert_replies("GET {cv}3 => \"v\"");
    // The target does not own the slot yet, but it must repair a key that a client creates there.
    target
        .assert_replies("ASKING\nINCR {cv}:fix:1")
        .wait_until_idle()
        .assert_replies("ASKING\nTTL {cv}:fix:1 => ~3600");
}

#[test]
fn policy_digest_identifies_a_node_with_different_rules() {
    let cluster = Cluster::start();
    let get_digests = || cluster.nodes.iter().map(|server| server.connect().get_policy_digest());
    let empty_digest = get_digests().next().unwrap();
    cluster.set_rules_on_all_nodes(RULES);
    let expected_digest = get_digests().next().unwrap();
    assert!(
        expected_digest != empty_digest && get_digests().all(|digest| digest == expected_digest)
    );
    cluster.nodes[2].connect().assert_replies("SAFE.POLICY SET *:fix:* repair ttl 2h grace 20ms");
    assert_eq!(get_digests().filter(|digest| *digest != expected_digest).count(), 1);
}

#[test]
fn key_by_key_resharding_loses_and_expires_no_key() {
    let cluster = Cluster::start();
    cluster.reshard_under_load(|| cluster.migrate_key_by_key(0, 1));
}

#[test]
fn atomic_or_redis_cli_resharding_loses_and_expires_no_key() {
    let cluster = Cluster::start();
    // The source replicates its policy, which must not abort the migration.
    let (replica, mut replica_client) =
        ServerBuilder::with_rules("").with_config("cluster-enabled yes").start_and_connect();
    replica_client.assert_replies(&format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[0].port));
    wait_until("the replica has joined", || {
        replica_client
            .run_command(&format!("CLUSTER REPLICATE {}", cluster.get_node_id(0)))
            .matches_pattern("OK")
    });
    wait_until("the replica has its primary's policy", || {
        replica_client.get_info_field("safestr", "safestr_policy_from").unwrap() == "primary"
    });
    cluster.nodes.iter().for_each(|node| wait_until_node_listed(node, "slave"));
    wait_until_cluster_is_up(&replica);
    cluster.reshard_under_load(|| {
        if !cluster.migrate_atomically(0, 1) {
            let (source_id, target_id) = (cluster.get_node_id(0), cluster.get_node_id(1));
            let slot_options = format!(
                "--cluster-slots {} --cluster-pipeline 100 --cluster-yes",
                MIGRATED_SLOT + 1
            );
            cluster.run_cluster_manager(&format!(
                "reshard {} --cluster-from {source_id} --cluster-to {target_id} {slot_options}",
                cluster.get_address(0)
            ));
        }
    });
}

#[test]
fn sweep_runs_after_a_slot_import() {
    let cluster = Cluster::start();
    cluster.nodes[0].connect().populate_keys(100, "SET {cv}% v");
    for (source_shard, target_shard) in [(0, 1), (1, 2)] {
        let mut target = cluster.nodes[target_shard].connect();
        // Every TTL from the first sweep exceeds the second `max`, whatever its jitter.
        let ttl_hours = 3 - target_shard;
        target
            .assert_replies(&format!(
                "SAFE.POLICY SET {{cv}}* repair ttl {ttl_hours}h max {ttl_hours}h sweep"
            ))
            .wait_until_idle();
        if target_shard == 1 || !cluster.migrate_atomically(source_shard, target_shard) {
            cluster.migrate_key_by_key(source_shard, target_shard);
        }
        assert_eq!(target.wait_until_idle().count_persistent_keys(), 0);
        assert_eq!((target.get_module_stat("swept"), target.get_module_stat("repaired")), (100, 0));
        let redirection = format!("-MOVED {MIGRATED_SLOT} {}", cluster.get_address(target_shard));
        for node in
            cluster.nodes.iter().filter(|node| node.port != cluster.nodes[target_shard].port)
        {
            wait_until("the node has the slot's new owner", || {
                node.connect().run_command("GET {cv}").matches_pattern(&redirection)
            });
        }
    }
}

/// Some servers extract a command's keys on an I/O thread, and crash if that calls into a module.
#[test]
fn every_command_is_safe_with_io_threads() {
    let cluster =
        Cluster::start_with_config("io-threads 4\nio-threads-do-reads yes\nappendonly yes");
    cluster.set_rules_on_all_nodes(RULES);
    let commands = [
        "MSETEX 1 {cv}m v EX 9999",
        "INCR {cv}:fix:n",
        "MSETEX 2 {cv}:no:1 v {cv}2 v",
        "MSET {cv}:no:1 v {cv}2 v",
        "safe.route.string {cv}3 v SETNX",
        "PERSIST {cv}:no:1",
        "SET {cv}:no:1 v IFNE x EX 99",
        "SAFE.SET {cv}4 v EX 99",
        "INCREX {cv}5 EX 99",
        "EXPIRE {cv}5 99 GT",
        "EXPIRETIME {cv}5",
        "PEXPIRETIME {cv}5",
        "DIGEST {cv}5",
        "STR.INSPECT {cv}5",
        "DELEX {cv}4 IFNE x",
        "SAFE.SCAN 0",
        "SAFE.LOG 1",
        "SAFE.POLICY LIST",
    ];
    let mut batch: Vec<_> =
        commands[..2].repeat(30).into_iter().chain(commands).map(split_args).collect();
    batch.push(split_args("SAFE.AUDIT MATCH x"));
    std::thread::scope(|scope| {
        for _ in 0..16 {
            let (mut client, batch) = (cluster.nodes[0].connect(), &batch);
            scope.spawn(move || {
                for _ in 0..60 {
                    let mut replies = client.run_pipeline(batch).into_iter();
                    assert_eq!(
                        replies.find(|reply| reply.is_error() && !reply.matches_pattern("-TTLPOLICY…")),
                        None
                    );
                }
            });
        }
    });
    cluster.nodes[0].connect().assert_replies("GET {cv}:fix:n => \"29760\"");
}

#[test]
fn scan_in_a_transaction_returns_every_key_or_an_error() {
    let cluster = Cluster::start();
    let mut client = cluster.nodes[0].connect();
    (0..150).for_each(|index| _ = client.run_command(&format!("SET k{index} v")));
    let key_count = client.assert_replies("SET {cv} v").run_command("DBSIZE").as_integer() as usize;
    let mut run_scan_after_command = |command: &str| {
        client
            .assert_replies(&format!("MULTI\n{command}\nSAFE.SCAN 0 COUNT 99999"))
            .run_command("EXEC")
            .get_items()[1]
            .clone()
    };
    assert_eq!(run_scan_after_command("PING").get_items()[1].get_items().len(), key_count);
    let reply = run_scan_after_command("GET {cv}");
    assert!(
        reply.matches_pattern("-ERR in a cluster…")
            || reply.get_items()[1].get_items().len() == key_count,
        "{reply}"
    );
}

/// `rdb-key-save-delay` slows the source's snapshot, which keeps the import in progress.
#[test]
fn replica_that_syncs_during_an_import_gives_imported_keys_no_ttl() {
    let cluster = Cluster::start();
    let (mut source, mut target) = (cluster.nodes[0].connect(), cluster.nodes[1].connect());
    let replica = ServerBuilder::with_rules("").with_config("cluster-enabled yes").start();
    let mut replica_client = replica.connect();
    replica_client.assert_replies(&format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[1].port));
    let mut rng = fastrand::Rng::with_seed(1);
    let padding: String = std::iter::repeat_with(|| rng.alphanumeric()).take(20_000).collect();
    source
        .populate_keys(400, &format!("SET {{cv}}:fix:% {padding}"))
        .assert_replies("CONFIG SET rdb-key-save-delay 10000");
    wait_until_node_listed(&replica, &cluster.get_node_id(1));
    cluster.set_rules_on_all_nodes(RULES);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            cluster.migrate_atomically(0, 1) || {
                cluster.migrate_key_by_key(0, 1);
                true
            }
        });
        sleep_ms(500);
        replica_client.assert_replies(&format!("CLUSTER REPLICATE {}", cluster.get_node_id(1)));
    });
    replica.wait_until_synced_with(&cluster.nodes[1]);
    assert_eq!(target.wait_until_idle().count_persistent_keys(), 400);
    replica_client.assert_replies("CLUSTER FAILOVER TAKEOVER");
    wait_until("the replica is promoted", || {
        replica_client.run_command("ROLE").matches_pattern("[\"master\"…")
    });
    assert_eq!(replica_client.wait_until_idle().count_persistent_keys(), 400);
}

#[test]
fn script_writes_are_tracked_when_consecutive_scripts_use_different_slots() {
    let cluster =
        Cluster::start_with_config(if get_server_version().valkey_version >= Some((9, 0)) {
            "cluster-databases 4"
        } else {
            ""
        });
    cluster.set_rules_on_all_nodes(RULES);
    let mut client = cluster.nodes[0].connect();
    let keys: Vec<_> =
        (0..50).map(|index| format!("{{{}}}:fix:{index}", ["b", "f"][index % 2])).collect();
    for command in ["SET _ v EX 999", "EVAL \"redis.call('PERSIST', KEYS[1])\" 1 _"] {
        let commands: Vec<_> = keys.iter().map(|key| command.replace('_', key)).collect();
        client.assert_pipeline_succeeds(&commands);
    }
    assert_eq!(
        (client.wait_until_idle().count_persistent_keys(), client.get_module_stat("repaired")),
        (0, 50)
    );
}
