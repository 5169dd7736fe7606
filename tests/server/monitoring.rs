//! The counters, `SAFE.LOG` and the server log.

use safestr_testkit::*;

const COUNTER_FIELDS: &str = "flagged refused repaired swept leaked";

#[test]
fn each_rule_has_its_own_counters() {
    let rules = "a:* audit max 1h grace 1h; f:* repair ttl 1m grace 1h; r:* reject ttl 1m grace 1h";
    let (_server, mut client) = Server::start_with_rules(rules);
    for prefix in ["a", "f", "r"] {
        for command in [
            "SET _:ok v EX 9",
            "MULTI",
            "SET _:ok v EX 9",
            "SET _:queued v",
            "EXEC",
            "SET _:1 v",
            "SETNX _:ok v",
            "MSET _:2 v _:3 v",
            "INCR _:4",
            "INCR _:5",
            "EXPIRE _:5 9",
            "HSET _:h f v",
            "EXPIRE _:h 9999",
            "PERSIST _:h",
        ] {
            client.run_command(&command.replace('_', prefix));
        }
    }
    client
        .assert_replies(&format!("SAFE.POLICY LOAD \"{}\"", rules.replace("grace 1h", "grace 0")))
        .wait_until_idle();
    let counts: Vec<_> = client
        .run_command("SAFE.POLICY LIST")
        .get_items()
        .iter()
        .map(|rule| rule.format_fields(COUNTER_FIELDS))
        .collect();
    assert_eq!(counts, ["4 0 0 0 5", "4 0 5 0 0", "5 3 2 0 0"]);
    client.assert_replies("SAFE.POLICY LOAD \"\"");
    assert_eq!(
        COUNTER_FIELDS.split(' ').map(|name| client.get_module_stat(name)).collect::<Vec<_>>(),
        [13, 3, 7, 0, 5]
    );
}

#[test]
fn audit_mode_flags_every_write_that_repair_would_change() {
    for (command, expected) in [
        ("SET a:1 v KEEPTTL", ["1 1", "0 0"]),
        ("INCREX a:1", ["1 1", "0 0"]),
        ("MSET a:1 v b:1 v", ["1 1", "1 1"]),
        ("SET t v EX 9999\nRENAME t a:1", ["1 0", "0 0"]),
        ("SET a:1 v EX 9999", ["1 0", "0 0"]),
        ("SAFE.SET a:1 v", ["1 1", "0 0"]),
    ] {
        let (_server, mut client) =
            Server::start_with_rules("a:* audit max 1h grace 0; b:* audit grace 0");
        let rules = client
            .assert_replies(command)
            .wait_until_idle()
            .run_command("SAFE.POLICY LIST")
            .get_items();
        assert_eq!(
            [0, 1].map(|index| rules[index].format_fields("flagged leaked")),
            expected,
            "{command}"
        );
    }
}

#[test]
fn command_after_a_script_in_a_transaction_is_logged() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1m grace 0");
    client
        .assert_replies("MULTI\nEVAL \"redis.call('GET', 'x')\" 0\nSET k:1 v\nINCRBY k:2 1\nEXEC")
        .wait_until_idle();
    let log = client.run_command("SAFE.LOG").get_items();
    let log: Vec<_> =
        log.iter().map(|entry| entry.format_fields("command outcome count")).collect();
    assert_eq!(log, [r#""incrby" "repaired" 1"#, r#""set" "repaired" 1"#, r#""set" "flagged" 1"#]);
}

#[test]
fn command_that_writes_nothing_is_not_counted() {
    let (server, mut client) = Server::start_with_rules("k:* repair ttl 1m grace 50ms");
    client.assert_replies("SET k:a 1 EX 999\nINCR k:b\nPERSIST k:z => 0");
    sleep_ms(200);
    // On servers whose filter gets no client id, any command could belong to this open transaction.
    server.connect().assert_replies("MULTI");
    for _ in 0..50 {
        client.assert_replies("SETNX k:a 1 => 0\nMULTI\nINCR k:a\nEXEC");
    }
    assert_eq!(
        (client.wait_until_idle().get_module_stat("flagged"), client.get_module_stat("repaired")),
        (1, 1)
    );
}

#[test]
fn violation_log_groups_entries_and_names_the_client() {
    let (server, mut admin_client) =
        Server::start_with_rules("r:* reject ttl 1m; a:* audit grace 0");
    let mut app_client = server.connect_as_user("app", "+@all ~*");
    (0..3).for_each(|index| _ = app_client.run_command(&format!("SET r:{index} v")));
    app_client.assert_replies(r#"EVAL "redis.call('INCR', 'a:1')" 0"#);
    admin_client.wait_until_idle();

    let entries = admin_client.run_command("SAFE.LOG").get_items();
    let fields = "count rule command outcome key client user";
    let client_fields = format!("\"{}\" \"app\"", app_client.get_local_address());
    let script_client_fields =
        if get_server_version().redis_version >= (7, 2) { &client_fields } else { "nil nil" };
    assert_eq!(
        entries[0].format_fields(fields),
        format!(r#"1 "a:*" "incr" "leaked" "a:1" {script_client_fields}"#)
    );
    assert_eq!(
        entries[1].format_fields(fields),
        format!(r#"3 "r:*" "set" "refused" "r:2" {client_fields}"#)
    );
    assert_eq!((entries.len(), admin_client.run_command("SAFE.LOG 1").get_items().len()), (2, 1));
    admin_client.assert_replies("SAFE.LOG -1 => -ERR…\nSAFE.LOG reset => OK\nSAFE.LOG => []");
}

#[test]
fn logs_are_bounded_and_the_server_log_omits_key_names() {
    let (server, mut client) = Server::start_with_rules("");
    client
        .populate_keys(200, "SAFE.POLICY SET r%:* repair ttl 1m")
        .populate_keys(200, &format!("SET r%:secret{} v", "x".repeat(999)));
    let entries = client.run_command("SAFE.LOG 1000").get_items();
    assert_eq!((entries.len(), entries[0].get_field("key").to_bytes().len()), (128, 128));
    let log = server.read_log();
    assert!((1..5).contains(&log.matches("flagged 'set'").count()), "{log}");
    assert!(!(log + &client.run_command("INFO everything").to_text()).contains("secret"));
}
