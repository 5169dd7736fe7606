//! Enforcement does not override the application's TTLs, evict its keys or fail its writes.

use safestr_testkit::*;

const SAMPLE_VALUE: &str = "vvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvvv";

#[test]
fn server_stall_or_client_pause_consumes_no_grace() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1h grace 2s");
    for (key, blocking_commands) in [
        ("k:1", &["DEBUG SLEEP 2.2"][..]),
        ("k:2", &["CLIENT PAUSE 2200 WRITE", "SET waits-for-the-pause v"]),
    ] {
        // The server times `WAIT`, in which the module's timer runs, so a delay of this thread
        // consumes no grace.
        let (create_command, expire_command) =
            (format!("INCR {key}"), format!("EXPIRE {key} 60 NX"));
        let commands =
            [&[&create_command, "WAIT 1 1"], blocking_commands, &["WAIT 1 60", &expire_command]];
        let replies = client.assert_pipeline_succeeds(&commands.concat());
        assert_eq!(replies.last().unwrap().as_integer(), 1, "{key}");
    }
    client.wait_until_idle().assert_replies("TTL k:1 => ~60\nTTL k:2 => ~60");
    assert_eq!(client.get_module_stat("repaired"), 0);
}

/// The key is recreated before its first grace period ends, and gets its `EXPIRE` after that.
#[test]
fn recreated_rate_limiter_key_keeps_its_own_ttl() {
    for rule in ["k:* repair ttl 1h grace 3s", "k:* reject ttl 1h max 1d grace 3s"] {
        let (_server, mut client) =
            Server::start_with_rules(&format!("{rule}; timer repair ttl 1h grace 1500ms"));
        client.run_in_lockstep(|client| {
            client.assert_replies("INCR k:h\nPEXPIRE k:h 500\nINCR k:control\nINCR timer");
            wait_until("half of the grace is over", || {
                client.run_command("TTL timer").as_integer() > 0
            });
            client.assert_replies("INCR k:h => 1\nTTL k:control => -1");
            wait_until("the first grace is over", || {
                client.run_command("TTL k:control").as_integer() > 0
            });
            client.assert_replies("EXPIRE k:h 60 NX => 1");
        });
        client.wait_until_idle().assert_replies("TTL k:h => ~60");
    }
}

#[test]
fn hash_with_field_ttls_is_not_repaired() {
    let (_server, mut client) = Server::start_with_rules("");
    if !get_server_version().has_field_ttls() {
        return assert!(
            client.run_command("HEXPIRE k 9 FIELDS 1 t").matches_pattern("-ERR unknown command…")
        );
    }
    client.assert_replies("HSET k:old t x\nHEXPIRE k:old 2592000 FIELDS 1 t\nHSET k:old-plain t x");
    client.assert_replies("SAFE.POLICY SET k:* repair ttl 10m max 1d type hash grace 1h");
    client
        .populate_keys(2_000, "HSET k:large f% x")
        .populate_keys(2_000, "HSET k:plain f% x")
        .assert_replies(
            "HSET k:j t x\nHEXPIRE k:j 2592000 FIELDS 1 t\nHEXPIRE k:large 2592000 FIELDS 1 f7
        HSET k:long t x\nHEXPIRE k:long 2592000 FIELDS 1 t\nEXPIRE k:long 2592000
        SAFE.POLICY SET k:* repair ttl 10m max 10m type any grace 0 sweep",
        );
    client.wait_until_idle().assert_replies(
        "TTL k:j => -1\nTTL k:large => -1\nTTL k:old => -1\nTTL k:long => ~2592000",
    );
    assert!(
        client.run_command("TTL k:plain").as_integer() > 0
            && client.run_command("TTL k:old-plain").as_integer() > 0
    );
    assert_eq!(client.run_command("STR.INSPECT k:j").get_field("verdict").to_text(), "field-ttl");
    assert_eq!(
        client.run_command("SAFE.AUDIT").get_field("rules").get_items()[0]
            .get_field("no-ttl")
            .as_integer(),
        0
    );
    client
        .assert_replies("HPERSIST k:j FIELDS 1 t")
        .wait_until_idle()
        .assert_replies("TTL k:j => ~600");
}

#[test]
fn background_work_continues_after_a_backward_clock_step() {
    let shim_path = build_c_library("tests/server/clock_step.c");
    let builder = ServerBuilder::with_rules("k:* repair ttl 10m grace 500ms")
        .with_env("LD_PRELOAD", shim_path.to_str().unwrap());
    let (server, mut client) = builder.start_and_connect();
    let get_server_seconds = |client: &mut Client| {
        client.run_command("TIME").get_items()[0].to_text().parse::<i64>().unwrap()
    };
    let initial_server_seconds = get_server_seconds(client.assert_replies("SET s:old v\nINCR k:1"));
    std::fs::write(server.get_file_path("step-back"), "").unwrap();
    wait_until("the clock steps back", || {
        get_server_seconds(&mut client) < initial_server_seconds - 3_000
    });
    client.assert_replies("INCR k:2\nSAFE.AUDIT\nSAFE.POLICY SET s:* repair ttl 10m sweep");
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
}

#[test]
fn audit_rule_causes_no_evictions_in_a_full_cache() {
    let measure_cache = |builder: ServerBuilder| {
        let (server, mut client) =
            builder.with_config("maxmemory 32mb\nmaxmemory-policy allkeys-lru").start_and_connect();
        assert_eq!(
            client.send_bulk_commands(0..700_000, &format!("SET c:% {SAMPLE_VALUE}")),
            0,
            "no write may fail"
        );
        (
            client.run_command("DBSIZE").as_integer(),
            get_peak_memory_bytes(server.get_process_id()).unwrap(),
        )
    };
    let ((key_count, peak_bytes), (baseline_key_count, baseline_peak_bytes)) = (
        measure_cache(ServerBuilder::with_rules("c:* audit grace 1h")),
        measure_cache(ServerBuilder::without_module()),
    );
    assert!(
        key_count >= baseline_key_count * 97 / 100,
        "{key_count} keys, not {baseline_key_count}"
    );
    // The allowance is a quarter of `maxmemory`, plus the module's code.
    assert!(
        peak_bytes <= baseline_peak_bytes + (8 << 20) + (2 << 20),
        "{peak_bytes} bytes, not {baseline_peak_bytes}"
    );
}

/// Keys in grace have no TTL yet, so `volatile-lru` cannot evict them.
#[test]
fn full_cache_with_a_volatile_eviction_policy_accepts_writes() {
    for (key_count, value) in [(500_000, SAMPLE_VALUE.into()), (20_000, SAMPLE_VALUE.repeat(100))] {
        let config = "maxmemory 32mb\nmaxmemory-policy volatile-lru";
        let (_server, mut client) = ServerBuilder::with_rules("c:* repair ttl 1h grace 1h")
            .with_config(config)
            .start_and_connect();
        assert_eq!(
            client.send_bulk_commands(0..key_count, &format!("SET c:% {value}")),
            0,
            "no write may fail"
        );
        assert!(client.get_info_number("evicted_keys") > 0 && client.get_module_stat("early") > 0);
    }
}

#[test]
fn direct_string_access_can_be_disabled() {
    let has_known_layout = get_server_version().valkey_version.is_none()
        && get_server_version().redis_version <= (7, 4)
        && get_server_version().redis_version != (7, 3);
    let (_server, mut client) = Server::start_with_rules("");
    assert_eq!(client.get_module_stat("direct_strings"), i64::from(has_known_layout));
    if get_server_version().redis_version >= (7, 0) {
        assert_eq!(
            client
                .assert_replies("CONFIG SET safestr.direct-strings NO")
                .get_module_stat("direct_strings"),
            0
        );
    }
    let (_server, mut client) =
        Server::start_with_rules("direct-strings=no direct-strings=no exempt");
    assert_eq!((client.get_module_stat("direct_strings"), client.get_module_stat("rules")), (0, 1));
    client.assert_replies(
        "SET k a\nSAFE.SET k b IFEQ a GET => \"a\"\nOBJECT ENCODING k => \"embstr\"",
    );
    assert!(
        ServerBuilder::with_rules("direct-strings=maybe")
            .try_start()
            .err()
            .unwrap()
            .contains("yes or no")
    );
}
