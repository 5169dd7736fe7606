//! Crashes, full memory, hardened configurations and known hazards of the module API.

use std::sync::atomic::{AtomicBool, Ordering};

use safestr_testkit::*;

const RULES: &str = "k:* repair ttl 10m grace 0; no:* reject ttl 10m";

#[test]
fn sigkill_loses_no_acknowledged_write_and_the_aof_loads_without_the_module() {
    let (mut server, mut client) = ServerBuilder::with_rules(RULES)
        .with_config("appendonly yes\nappendfsync always")
        .start_and_connect();
    client
        .assert_replies("INCR k:n\nINCREX f BYFLOAT 0.1 EX 999\nSET gone v\nDELEX gone IFEQ v")
        .wait_until_idle();
    let mut observer = server.connect();
    let acknowledged_write_count = std::thread::scope(|scope| {
        let writer = scope.spawn(move || {
            let write_templates = [
                "SAFE.SET k:a% v",
                "SAFE.SET k:b% v NX",
                "MSETEX 2 k:c% v k:d% v EX 600",
                "SET k:e% v IFNE x EX 600",
            ];
            let mut run_round = |index: &u32| {
                write_templates.iter().all(|template| {
                    client
                        .try_run_args(&split_args(&template.replace('%', &index.to_string())))
                        .is_ok()
                })
            };
            (0..).find(|index| !run_round(index)).unwrap()
        });
        wait_until("the writer has created 200 keys", || {
            observer.run_command("DBSIZE").as_integer() > 200
        });
        server.kill();
        writer.join().unwrap()
    });
    let mut client = server.restart_without_module();
    for index in 0..acknowledged_write_count {
        client.assert_replies(&format!(
            "EXISTS k:a{index} k:b{index} k:c{index} k:d{index} k:e{index} => 5"
        ));
    }
    assert_eq!(
        client
            .assert_replies("GET f => \"0.1\"\nEXISTS gone => 0\nTTL k:n => ~600")
            .count_persistent_keys(),
        0
    );
}

#[test]
fn snapshot_loads_without_the_module() {
    let (mut server, mut client) = Server::start_with_rules(RULES);
    let digest = client
        .assert_replies("SET k:1 v\nINCR k:2\nSAFE.SET x v")
        .wait_until_idle()
        .assert_replies("SAVE")
        .run_command("DEBUG DIGEST");
    assert_eq!(server.restart_without_module().run_command("DEBUG DIGEST"), digest);
}

#[test]
fn keys_are_repaired_when_memory_is_full() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 10m grace 1h");
    client
        .populate_keys(1_000, "INCR k:%")
        .assert_replies("CONFIG SET maxmemory 1\nINCR k:new => -OOM…");
    assert_eq!(
        client
            .assert_replies(&format!("SAFE.POLICY SET {RULES}"))
            .wait_until_idle()
            .count_persistent_keys(),
        0
    );

    client.assert_replies("CONFIG SET maxmemory 8mb\nCONFIG SET maxmemory-policy allkeys-lru");
    for _ in 0..40 {
        client.populate_keys(500, &format!("APPEND k:% {}", "x".repeat(1_000)));
    }
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
    assert_ne!(client.get_info_field("stats", "evicted_keys").unwrap(), "0");
}

#[test]
fn rules_are_enforced_with_io_threads() {
    let server = ServerBuilder::with_rules(RULES)
        .with_config("io-threads 2\nio-threads-do-reads yes")
        .start();
    std::thread::scope(|scope| {
        for thread_index in 0..12 {
            let mut client = server.connect_as_user("u", "+@all ~k:* ~no:*");
            scope.spawn(move || {
                for template in [
                    "SET k:_a% v",
                    "INCR k:_b%",
                    "SET k:_a% w IFNE x",
                    "MSETEX 2 k:_c% v no:_% v EX 999",
                ] {
                    client.populate_keys(500, &template.replace('_', &format!("{thread_index}:")));
                }
                client.assert_replies("MSET no:1 v => -TTLPOLICY…");
            });
        }
    });
    assert_eq!(
        server
            .connect()
            .wait_until_idle()
            .assert_replies("DBSIZE => 24000")
            .count_persistent_keys(),
        0
    );
}

#[test]
fn renamed_command_gives_a_clear_error() {
    let rename_config = "rename-command CONFIG \"\"\nrename-command SLOWLOG \"\"\nrename-command SET put\nrename-command MEMORY mem";
    let (server, mut client) =
        ServerBuilder::with_rules(RULES).with_config(rename_config).start_and_connect();
    client.assert_replies(
        "put k:1 v
        PING
        SET no:1 v => -ERR unknown command…
        SAFE.SET k:2 v => -ERR safestr needs the SET command for this, but it is renamed or disabled
        STR.INSPECT k:1 => -ERR safestr needs the MEMORY command…
        SAFE.POLICY SET a:* audit => OK
        HSET h f v
        SAFE.AUDIT",
    );
    client.wait_until_idle().assert_replies("TTL k:1 => ~600");
    server
        .connect_as_user("u", "+@all -@admin ~*")
        .assert_replies("SAFE.POLICY DEL a:* => -NOPERM…\nSAFE.LOG => -NOPERM…");

    let log = ServerBuilder::with_rules(RULES)
        .with_config("rename-command PEXPIREAT \"\"")
        .try_start()
        .err()
        .unwrap();
    assert!(log.contains("needs the PEXPIREAT command"), "{log}");
}

#[test]
fn module_loads_under_traffic_and_refuses_to_unload() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let load_command = format!("MODULE LOAD {}", get_module_path(ModuleBuild::Release).display());
    let mut transaction_client = server.connect();
    transaction_client.assert_replies("SET k:old v\nMULTI\nSET k:queued v");
    let should_stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut writer = server.connect();
            while !should_stop.load(Ordering::Relaxed) {
                writer.populate_keys(100, "SET k:% v");
            }
        });
        let replies = [
            &format!("{load_command} k:* repair"),
            &format!("{load_command} {RULES}"),
            &load_command,
        ]
        .map(|load_command| client.run_command(load_command));
        should_stop.store(true, Ordering::Relaxed);
        assert_eq!(replies.map(|reply| reply.is_error()), [true, false, true]);
    });
    transaction_client.assert_replies("EXEC\nMULTI\nSET no:1 v");
    client.assert_replies("ACL SETUSER u +safe.set\nMODULE UNLOAD safestr => -ERR…");
    transaction_client.assert_replies("EXEC => [OK]");
    client
        .wait_until_idle()
        .assert_replies("TTL k:queued => ~600\nTTL no:1 => ~600\nTTL k:old => -1");
}

/// On Valkey 9.1.0, inserting an argument into a script's command corrupts the heap. Many
/// insertions make that detectable.
#[test]
fn scripts_that_violate_rules_do_not_corrupt_the_heap() {
    let (_server, mut client) = Server::start_with_rules(RULES);
    let script = "for n = 1, 100 do redis.call('SET', 'k:' .. n, 'v') redis.call('SET', 'no:' .. n, 'v') \
                  redis.call('MSET', 'no:m', n) redis.call('SET', 'k:c', n, 'IFNE', 'x') redis.call('INCREX', 'k:i') end";
    client.populate_keys(200, &format!("EVAL \"{script}\" 0"));
    assert_eq!(client.wait_until_idle().assert_replies("DBSIZE => 203").count_persistent_keys(), 0);
}

#[test]
fn shutdown_with_pending_work_succeeds() {
    let (mut server, mut client) =
        ServerBuilder::with_rules("").with_config("appendonly yes").start_and_connect();
    client
        .populate_keys(50_000, "SET k:% v")
        .assert_replies("SAFE.POLICY SET k:* repair ttl 1h grace 0 sweep")
        .populate_keys(1_000, "INCR k:n%");
    assert!(client.try_run_args(&["SHUTDOWN"]).is_err());
    wait_until("the server has shut down", || server.read_log().contains("ready to exit"));
    server.restart_without_module().assert_replies("DBSIZE => 51000");
}

#[test]
fn panic_in_a_command_or_hook_does_not_stop_the_server() {
    let (server, mut client) = ServerBuilder::without_module()
        .allow_panics()
        .with_module(ModuleBuild::FaultInjection, RULES)
        .start_and_connect();
    let config_case = ("Config", "CONFIG SET safestr.policy \"x audit\" => -ERR …internal error…");
    let cases = [
        (
            "Command",
            "SAFE.SET a v => -ERR internal error in safestr…\nSET no:1 v => -ERR internal error…",
        ),
        ("Filter", "SET a v => OK"),
        ("Event", "INCR k:1 => 1"),
        ("Lifecycle", "SWAPDB 1 2"),
        ("Scan", "SAFE.AUDIT"),
        ("Info", "INFO everything"),
        ("Timer", "INCR k:2 => 1"),
    ];
    let get_keys_case = ("Keys", "COMMAND GETKEYS safe.route.string a v SETNX => -ERR…");
    let version_specific_cases = [
        (get_server_version().redis_version >= (7, 0)).then_some(config_case),
        (get_server_version().redis_version < (8, 1)).then_some(get_keys_case),
    ];
    for (entry_point, script) in
        cases.into_iter().chain(version_specific_cases.into_iter().flatten())
    {
        let trigger_path = server.get_file_path(&format!("panic-in-{entry_point}"));
        let count_panics = || server.read_log().matches("internal error at").count();
        let initial_panic_count = count_panics();
        std::fs::write(&trigger_path, "").unwrap();
        client.assert_replies(script);
        wait_until(entry_point, || count_panics() > initial_panic_count);
        std::fs::remove_file(trigger_path).unwrap();
    }
    client.wait_until_idle().assert_replies("TTL k:2 => ~600\nSET no:1 v => -TTLPOLICY…");
}

#[test]
fn panic_during_load_fails_only_the_load() {
    let (server, mut client) = ServerBuilder::without_module().allow_panics().start_and_connect();
    let load_command =
        format!("MODULE LOAD {} {RULES}", get_module_path(ModuleBuild::FaultInjection).display());
    std::fs::write(server.get_file_path("panic-in-Load"), "").unwrap();
    client.assert_replies(&format!("{load_command} => -ERR…\nSET no:1 v => OK"));
    std::fs::remove_file(server.get_file_path("panic-in-Load")).unwrap();
    client.assert_replies(&format!("{load_command} => OK\nSET no:1 v => -TTLPOLICY…"));
}

/// Redis 8.6 aborts when a string's reference count reaches 2^23, and each queued or replicated
/// command holds a reference.
#[test]
#[ignore = "needs 4 GB of memory"]
fn transaction_of_8_million_routed_commands_shares_no_string() {
    const COMMAND_COUNT: usize = (1 << 23) + 100;
    let (_server, mut client) = ServerBuilder::with_rules("k reject ttl 1h").start_and_connect();
    assert_eq!(client.assert_replies("MULTI").send_bulk_commands(0..COMMAND_COUNT, "SET k v"), 0);
    client.assert_replies("DISCARD\nSET k v => -TTLPOLICY…");
}
