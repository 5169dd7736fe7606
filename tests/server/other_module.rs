//! Interaction with a second module, `other_module.c`.

use std::path::PathBuf;
use std::sync::LazyLock;

use safestr_testkit::*;

const RULES: &str = "k:* repair ttl 10m grace 0; no:* reject ttl 10m";

static OTHER_MODULE_PATH: LazyLock<PathBuf> =
    LazyLock::new(|| build_c_library("tests/server/other_module.c"));

/// The other module's calls have no user and no connection. Querying either crashes some servers.
#[test]
fn other_module_can_call_any_command() {
    let load_directive = format!("loadmodule {}", OTHER_MODULE_PATH.display());
    let (_server, mut client) =
        ServerBuilder::with_rules(RULES).with_config(&load_directive).start_and_connect();
    for _ in 0..50 {
        client.assert_replies(
            r#"other.call SAFE.SET k:1 v => OK
            other.call SET k:2 v => OK
            other.call SET k:3 v IFNE x => OK
            other.call INCR k:4
            other.call SAFE.SET no:1 v => -TTLPOLICY…
            EVAL "return redis.call('other.call', 'SAFE.SET', 'k:6', 'v')" 0 => OK"#,
        );
    }
    // Redis 6.2 crashes, even without safestr, if a module runs a script that writes.
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies(r#"other.call EVAL "redis.call('SAFE.SET', 'k:1', 'v') return redis.call('EXPIRE', 'k:1', 99)" 0 => 1"#);
    }
    assert_eq!(client.wait_until_idle().assert_replies("DBSIZE => 5").count_persistent_keys(), 0);
}

#[test]
fn modules_receive_each_others_events_in_either_load_order() {
    let (other_path, safestr_path) =
        (OTHER_MODULE_PATH.display(), get_module_path(ModuleBuild::Release).display());
    let load_commands =
        [format!("MODULE LOAD {other_path}"), format!("MODULE LOAD {safestr_path} {RULES}")];
    for load_order in [[0, 1], [1, 0]] {
        let (_server, mut client) = ServerBuilder::without_module().start_and_connect();
        client
            .assert_replies(&load_order.map(|index| &*load_commands[index]).join("\n"))
            .assert_replies(
                "SAFE.SET k:1 a EX 99
            SAFE.SET k:1 b IFEQ a EX 99
            other.eventcount => 2
            other.persist k:1",
            );
        // Without generic events, safestr tracks only commands, and this write used the module API.
        let has_generic_events =
            client.get_info_field("safestr", "safestr_events").unwrap().contains("generic");
        client.wait_until_idle().assert_replies(if has_generic_events {
            "TTL k:1 => ~600"
        } else {
            "TTL k:1 => -1"
        });
        assert_eq!(client.get_module_stat("direct_strings"), 0);
    }
}

/// The allocator gives the module's new string the address of the client's last one.
#[test]
fn timer_write_is_not_attributed_to_the_last_client_command() {
    let load_directive = format!("loadmodule {}", OTHER_MODULE_PATH.display());
    let (_server, mut client) =
        ServerBuilder::with_rules(RULES).with_config(&load_directive).start_and_connect();
    for last_command in ["SET k:1 v EX 999", "SET k:1 v NX EX 999", "SET k:2 v EX 999"] {
        // No timer runs between the commands of one pipeline.
        client.assert_pipeline_succeeds(&["SET k:1 v EX 999", "other.schedulewrite", last_command]);
        sleep_ms(150);
        wait_until("the timer has written k:1", || {
            client.run_command("GET k:1").matches_pattern("\"late\"")
        });
        client.wait_until_idle().assert_replies("TTL k:1 => ~600");
    }
}

#[test]
fn other_module_can_write_in_the_event_of_a_repair() {
    let load_directive = format!("loadmodule {}", OTHER_MODULE_PATH.display());
    let (_server, mut client) =
        ServerBuilder::with_rules(RULES).with_config(&load_directive).start_and_connect();
    client
        .assert_replies("other.writeonevent\nINCR k:1")
        .wait_until_idle()
        .assert_replies("TTL k:1 => ~600\nTTL k:reaction => ~600");
}

/// RedisJSON raises events of the module class, and Valkey's JSON and Bloom modules generic ones.
#[test]
fn new_keys_of_another_module_are_repaired_and_updated_keys_are_not() {
    const EVENT_CLASSES: [u32; 3] = [0, 1 << 2, 1 << 13];
    for event_class in EVENT_CLASSES {
        let (_server, mut client) = Server::start_with_rules("");
        client.assert_replies(&format!(
            "MODULE LOAD {}\nSELECT 3\nother.upsert k:old {event_class}",
            OTHER_MODULE_PATH.display()
        ));
        client
            .assert_replies("DEBUG SET-ACTIVE-EXPIRE 0")
            .assert_replies(&format!("other.upsert k:expired {event_class}\nPEXPIRE k:expired 1"));
        sleep_ms(5);
        client.assert_replies("SAFE.POLICY SET k:* repair ttl 10m type any grace 0");
        for key in ["k:old", "k:new", "k:expired"] {
            client.assert_replies(&format!("other.upsert {key} {event_class}"));
        }
        client.assert_replies(&format!("MULTI\nother.upsert k:old {event_class}\nEXEC"));
        // Redis 6.2 has no event for a new key, and no module class in its first releases.
        let is_event_visible = event_class == 1 << 2
            || get_server_version().redis_version >= (7, 0)
            || (event_class != 0
                && client.get_info_field("safestr", "safestr_events").unwrap().contains("other"));
        let expected = if is_event_visible { "~600" } else { "-1" };
        client.wait_until_idle().assert_replies(&format!(
            "TTL k:old => -1\nTTL k:new => {expected}\nTTL k:expired => {expected}"
        ));
    }
}
