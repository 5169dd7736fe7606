//! `SAFE.AUDIT` and `SAFE.SCAN`.

use std::collections::BTreeSet;

use safestr_testkit::*;

fn populate_keyspace(client: &mut Client) {
    client.populate_keys(3_000, &format!("SET thumb:% {}", "x".repeat(200)));
    client
        .populate_keys(500, "HSET :1:cart_% item 1 other 2")
        .populate_keys(200, "SET :1:views.page.% v");
    client
        .populate_keys(40, "SET s:bare:% v")
        .populate_keys(30, "SET s:ok:% v EX 300")
        .populate_keys(20, "SET s:long:% v EX 9999999");
    client
        .assert_replies("SELECT 7")
        .populate_keys(10, "RPUSH s:list:% v")
        .assert_replies("SELECT 0");
    client.assert_replies("SAFE.POLICY LOAD \"s:* repair ttl 1h max 1d; unused:* audit\"");
}

/// `MEMORY USAGE`, plus the size of the key name on Valkey 8.1, which omits it.
fn get_memory_usage(client: &mut Client, key: &str) -> i64 {
    let name_bytes = if get_server_version().valkey_version == Some((8, 1)) {
        key.len().next_multiple_of(16)
    } else {
        0
    };
    client.run_command(&format!("MEMORY USAGE {key}")).as_integer() + name_bytes as i64
}

#[test]
fn audit_counts_keys_by_rule_and_finds_leaking_shapes() {
    let (_server, mut client) = Server::start_with_rules("");
    populate_keyspace(&mut client);
    let report = client.run_command("SAFE.AUDIT");
    assert_eq!(report.format_fields("keys persistent"), "3800 3750");
    assert_eq!(
        report.get_field("ttl-histogram").format_fields("<1m <1h <1d <7d <30d >=30d"),
        "0 30 0 0 0 20"
    );
    let format_rows = |name, fields| {
        report
            .get_field(name)
            .get_items()
            .iter()
            .map(|row| row.format_fields(fields))
            .collect::<Vec<_>>()
    };
    let rules = format_rows("rules", "pattern keys no-ttl over-max other-type");
    assert_eq!(rules, [r#""s:*" 100 40 20 10"#, r#""unused:*" 0 0 0 0"#]);
    let expected = [
        r#""thumb:*" 3000 "string""#,
        r#"":1:cart_*" 500 "hash""#,
        r#"":1:views.page.*" 200 "string""#,
        r#""s:list:*" 10 "list""#,
    ];
    assert_eq!(format_rows("unruled", "pattern persistent types"), expected);

    for (shape, key) in
        report.get_field("unruled").get_items().iter().zip(["thumb:999", ":1:cart_99"])
    {
        let bytes_per_key = shape.get_field("bytes").as_integer() as f64
            / shape.get_field("persistent").as_integer() as f64;
        let measured_bytes = get_memory_usage(&mut client, key) as f64;
        assert!(
            (0.75..1.33).contains(&(bytes_per_key / measured_bytes)),
            "{key}: {bytes_per_key} bytes, not {measured_bytes}"
        );
    }
    assert_eq!(
        client.run_command("safe.audit match s:*").format_fields("keys persistent"),
        "100 50"
    );
}

/// Returns the lines of `SAFE.AUDIT TEXT`, without their indentation.
fn get_report_lines(client: &mut Client) -> Vec<String> {
    let lines = client.run_command("SAFE.AUDIT TEXT").get_items();
    lines.iter().map(|line| line.to_text().trim().into()).collect()
}

#[test]
fn text_report_ends_with_a_question_or_a_valid_rule() {
    let (_server, mut client) = Server::start_with_rules("");
    populate_keyspace(&mut client);
    let text = get_report_lines(&mut client).join(" ");
    let expected = "3,800 keys; 3,750 (98%) have no TTL…No leak is evident…would change 60 keys…\
                    the largest unknown shape, thumb:*: …?";
    assert!(matches_pattern(&text, expected), "{text}");

    client.populate_keys(1000, "SET csrf:% v").populate_keys(900, "EXPIRE csrf:% 600");
    let last_line = get_report_lines(&mut client).pop().unwrap();
    assert_eq!(last_line, "SAFE.POLICY SET csrf:* audit ttl 10m");
    let text = get_report_lines(client.assert_replies(&last_line)).join(" ");
    assert!(text.contains("Next, sweep the largest leak, csrf:*"), "{text}");
}

#[test]
fn text_report_warns_if_its_rule_overrides_an_enforcing_rule() {
    let (_server, mut client) = Server::start_with_rules("*:lock reject ttl 30s");
    client.populate_keys(50, "SET mycache:% v").populate_keys(25, "EXPIRE mycache:% 600");
    let text = get_report_lines(&mut client).join(" ");
    assert!(text.contains("this overrides '*:lock reject'"), "{text}");
    assert!(text.ends_with("SAFE.POLICY SET mycache:* audit ttl 10m"), "{text}");
}

#[test]
fn top_limits_the_shapes() {
    let (_server, mut client) = Server::start_with_rules("");
    for word in ('a'..='f').flat_map(|first_letter| {
        ('a'..='f').map(move |second_letter| format!("x{first_letter}{second_letter}"))
    }) {
        client.populate_keys(9, &format!("SET {word}:% v"));
    }
    for (option, expected) in [("", (30, 6)), ("TOP 2", (2, 34)), ("top ALL", (36, 0))] {
        let report = client.run_command(&format!("SAFE.AUDIT {option}"));
        let row_count = report.get_field("unruled").get_items().len();
        assert_eq!((row_count, report.get_field("more-unruled").as_integer()), expected);
    }
    client.assert_replies(
        "SAFE.AUDIT TOP 0 => -ERR the number of shapes…\nSAFE.AUDIT TOP => -ERR syntax error",
    );
}

#[test]
fn audit_sizes_rare_large_keys_and_dissimilar_collections_separately() {
    let (_server, mut client) = Server::start_with_rules("");
    client
        .populate_keys(25, "MSET a%x:1 v a%x:2 v")
        .assert_replies(&format!("SET big:1 {}", "x".repeat(1 << 20)));
    client.populate_keys(5_000, "HSET myapp:production:flag:% f x");
    client.populate_keys(5_000, &format!("HSET myapp:production:blob:% f {}", "x".repeat(1_000)));
    let shapes = client.run_command("SAFE.AUDIT").get_field("unruled").get_items();
    for (prefix, count) in
        [("big:", 1), ("myapp:production:flag:", 5_000), ("myapp:production:blob:", 5_000)]
    {
        let shape = shapes
            .iter()
            .find(|shape| shape.get_field("pattern").to_text() == format!("{prefix}*"));
        let measured_bytes =
            get_memory_usage(&mut client, &format!("{prefix}{}", 1.max(count - 1))) * count;
        assert!(
            shape.expect(prefix).get_field("bytes").as_integer().abs_diff(measured_bytes)
                < measured_bytes as u64 / 5,
            "{shapes:?}"
        );
    }
}

#[test]
fn audit_and_scan_write_nothing_and_preserve_idle_times() {
    let (server, mut client) = Server::start_with_rules("");
    populate_keyspace(&mut client);
    let mut stream = ReplicationStream::attach_to_primary(&server);
    let keys = ["thumb:1", ":1:cart_1", "s:bare:1", "s:long:19"];
    let are_keys_idle = |client: &mut Client| {
        keys.iter()
            .all(|key| client.run_command(&format!("OBJECT IDLETIME {key}")).as_integer() >= 2)
    };
    wait_until("the keys are idle", || are_keys_idle(&mut client));
    client.assert_replies("SAFE.AUDIT\nSAFE.SCAN 0 COUNT 99999");
    assert!(are_keys_idle(&mut client));
    assert_eq!(stream.take_commands(), [""; 0]);
}

#[test]
fn audit_is_rejected_in_transactions_and_scripts() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"MULTI
        SAFE.AUDIT
        EXEC => [-ERR SAFE.AUDIT cannot run in MULTI or a script]
        EVAL "return redis.call('SAFE.AUDIT')" 0 => -ERR…
        SAFE.AUDIT MATCH => -ERR syntax error
        SAFE.AUDIT TEXT => [0 keys;…"#,
    );
}

#[test]
fn audit_blocks_only_its_caller_and_stops_on_disconnect() {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies("DEBUG POPULATE 1000000");
    // `interrupt_audit` runs in the counting pass, and gets the caller's connection and id.
    let mut run_during_audit = |interrupt_audit: &dyn Fn(&mut Client, Client, Reply)| {
        let mut caller_client = server.connect();
        let client_id = caller_client.run_command("CLIENT ID");
        client.run_in_lockstep(|client| {
            caller_client.send_command("SAFE.AUDIT");
            // The first, short scan only samples names for the shapes.
            wait_until("the audit is in its counting pass", || {
                client.get_module_stat("audit_scanned") > 100_000
            });
            assert_eq!(
                (client.get_module_stat("audits_running"), client.get_module_stat("audit_total")),
                (1, 1_000_000)
            );
            interrupt_audit(client, caller_client, client_id);
        })
    };
    let assert_audit_stops_early = |client: &mut Client| {
        wait_until("the audit stops", || {
            assert!(
                client.get_module_stat("audit_scanned") < 900_000,
                "the audit was not cancelled"
            );
            client.get_module_stat("audits_running") == 0
        })
    };

    run_during_audit(&|client, caller_client, _| {
        drop(caller_client);
        assert_audit_stops_early(client);
    });
    run_during_audit(&|client, mut caller_client, client_id| {
        client.assert_replies(&format!("CLIENT UNBLOCK {client_id} => 1"));
        assert_audit_stops_early(client);
        assert!(caller_client.read_reply().matches_pattern("-UNBLOCKED…"));
    });
    run_during_audit(&|client, mut caller_client, _| {
        client.assert_replies("SWAPDB 0 1\nFLUSHALL ASYNC");
        wait_until("the audit ends", || client.get_module_stat("audits_running") == 0);
        // The server sends the reply of a module's blocked client in a later iteration.
        client.assert_replies("PING");
        assert!(caller_client.read_reply().get_field("keys").as_integer() < 1_000_000);
    });
}

#[test]
fn scan_lists_the_keys_without_a_ttl() {
    let (_server, mut client) = Server::start_with_rules("");
    populate_keyspace(&mut client);
    let mut scan_all_keys = |options: &str| {
        let (mut cursor, mut keys) = ("0".to_string(), BTreeSet::new());
        loop {
            let page = client.run_command(&format!("SAFE.SCAN {cursor} {options}")).get_items();
            keys.extend(page[1].get_items().iter().map(Reply::to_text));
            cursor = page[0].to_text();
            if cursor == "0" {
                return keys;
            }
        }
    };
    assert_eq!(scan_all_keys("").len(), 3_740);
    assert_eq!(
        scan_all_keys("MATCH s:* COUNT 100"),
        (0..40).map(|index| format!("s:bare:{index}")).collect()
    );
    assert_eq!(scan_all_keys("type hash count 1000").len(), 500);
    client.assert_replies(
        "SAFE.SCAN x => -ERR invalid cursor\nSAFE.SCAN 0 COUNT => -ERR syntax error",
    );
}

#[test]
fn audit_reports_no_idle_time_for_shared_integers() {
    let (_server, mut client) = Server::start_with_rules("");
    let report = client.populate_keys(100, "SET hits:% 7").run_command("SAFE.AUDIT");
    let idle_seconds = report.get_field("unruled").get_items()[0].get_field("idle");
    let is_shared_integer = client.run_command("OBJECT REFCOUNT hits:1").as_integer() > 1;
    assert!(
        if is_shared_integer {
            idle_seconds.matches_pattern("nil")
        } else {
            idle_seconds.as_integer() < 60
        },
        "{idle_seconds}"
    );
}

#[test]
fn field_ttl_lookup_preserves_idle_time() {
    let (_server, mut client) = Server::start_with_rules("");
    // On a server without field TTLs, `HEXPIRE` fails and the module does no lookup.
    client.assert_replies("HSET other f v\nHSET h f v").run_command("HEXPIRE other 999 FIELDS 1 f");
    let payload = client.run_command("DUMP h").to_bytes();
    client.run_args(&[b"RESTORE", &b"h"[..], b"0", &payload, b"REPLACE", b"IDLETIME", b"5003"]);
    client.assert_replies("SAFE.AUDIT\nSTR.INSPECT h");
    let idle_seconds = client.run_command("OBJECT IDLETIME h").as_integer();
    assert!((5_000..5_100).contains(&idle_seconds), "{idle_seconds}");
}
