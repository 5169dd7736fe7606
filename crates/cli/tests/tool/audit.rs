//! `audit` on one server.

use safestr_testkit::*;
use serde_json::{Value as Json, json};

use crate::harness::*;

#[test]
fn audit_finds_the_leak_on_a_server_without_the_module() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let report = run_json_audit(&server.get_url(), &[]);
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]);
    assert_eq!(report["ttl-histogram"]["<1h"], 200);
    let leaking_shape = find_unruled_shape(&report, "sess:*");
    assert_eq!(
        json!([leaking_shape["keys"], leaking_shape["persistent"], leaking_shape["advice"]]),
        json!([500, 300, "leak"])
    );
    assert!(
        leaking_shape["idle"].is_u64() && leaking_shape["bytes"].as_u64() > Some(300 * 40),
        "{leaking_shape}"
    );
    assert_eq!(report["largest"][0]["key"], "jobs");
    let expected_length =
        if get_server_version().redis_version >= (7, 2) { json!(1_000) } else { Json::Null };
    assert_eq!(report["largest"][0]["length"], expected_length);
    assert_eq!(report["notes"], json!([]));

    let expected_text = format!(
        "702 keys; 502 …\nRecoverable: …'{}'…--emit-rules ttl.rules\nsafestr sweep ttl.rules <url> --dry-run",
        leaking_shape["rule"].as_str().unwrap()
    );
    create_cli_command(&["audit", &server.get_url()]).run().assert_output(0, &expected_text, "");
}

#[test]
fn empty_server_has_an_empty_report() {
    let server = ServerBuilder::without_module().start();
    assert_eq!(get_key_counts(&run_json_audit(&server.get_url(), &[])), [0, 0]);
}

#[test]
fn audit_writes_nothing_and_preserves_access_frequencies() {
    let builder = ServerBuilder::without_module()
        .with_config("maxmemory-policy allkeys-lfu\nlfu-log-factor 0\nlfu-decay-time 0");
    let (server, mut client) = start_with_sample_keys(builder);
    if get_server_version().has_field_ttls() {
        client.assert_replies("HEXPIRE user:7:profile 999 FIELDS 1 name");
    }
    // Under these settings, each use of a key adds one to its frequency.
    let mut get_server_state = || {
        let keys = ["schema_version", "sess:17", "sess:27", "user:7:profile", "user:8:profile"];
        let frequencies = keys.map(|key| client.run_args(&["OBJECT", "FREQ", key]).as_integer());
        (frequencies, client.get_info_field("persistence", "rdb_changes_since_last_save"))
    };
    let initial_state = get_server_state();
    assert!(get_notes(&run_json_audit(&server.get_url(), &[])).contains("no idle times"));
    server.connect_as_user("reader", "~* +@all -memory");
    run_json_audit(&format!("redis://reader:secret@{}", server.get_address()), &[]);
    assert_eq!(get_server_state(), initial_state);
}

#[test]
fn audit_reads_every_database_or_the_selected_one() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 3").populate_keys(50, "SET thumb:% v");
    let report = run_json_audit(&server.get_url(), &[]);
    assert_eq!(
        (get_key_counts(&report)[0], &find_unruled_shape(&report, "thumb:*")["db"]),
        (SAMPLE_KEY_COUNT + 50, &json!(3))
    );

    let url_with_db = format!("{}/3", server.get_url());
    for report in
        [run_json_audit(&server.get_url(), &["--db", "3"]), run_json_audit(&url_with_db, &[])]
    {
        assert_eq!(get_key_counts(&report), [50, 50]);
        assert!(get_notes(&report).contains("Only database 3"));
    }
    create_cli_command(&["audit", &url_with_db, "--db", "0"])
        .run()
        .assert_error("contradicts the URL");
    assert_eq!(
        get_key_counts(&run_json_audit(&server.get_url(), &["--match", "sess:*"])),
        [500, 300]
    );
}

#[test]
fn rules_option_previews_a_file_instead_of_the_active_policy() {
    let (server, mut client) =
        start_with_sample_keys(ServerBuilder::with_rules("user:* audit type hash"));
    assert_eq!(run_json_audit(&server.get_url(), &[])["rules"][0]["no-ttl"], 200);

    let file = TextFile::new("s* repair ttl 1h sweep");
    let report = run_json_audit(&server.get_url(), &["--rules", file.path()]);
    let shapes = &report["rules"][0]["shapes"];
    assert_eq!(
        json!([shapes[0]["pattern"], shapes[1]["pattern"]]),
        json!(["schema_version", "sess:*"])
    );
    client.assert_replies(
        "SAFE.POLICY LIST => [[\"pattern\", \"user:*\"…]]\nTTL schema_version => -1",
    );
}

#[test]
fn hash_with_a_field_ttl_is_not_persistent() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.populate_keys(2_000, "HSET tokens:1 f% v").populate_keys(2_000, "HSET tokens:2 f% v");
    let has_field_ttls = get_server_version().has_field_ttls();
    if has_field_ttls {
        client.assert_replies("HEXPIRE tokens:1 999 FIELDS 1 f1234");
    }
    assert_eq!(
        get_key_counts(&run_json_audit(&server.get_url(), &[])),
        [2, 2 - u64::from(has_field_ttls)]
    );
}

#[test]
fn shared_integer_has_no_idle_time() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.populate_keys(50, "SET invoice_seq:% 5");
    let is_shared_integer = client.run_command("OBJECT REFCOUNT invoice_seq:1").as_integer() > 1;
    let report = run_json_audit(&server.get_url(), &[]);
    assert_eq!(find_unruled_shape(&report, "invoice_seq:*")["idle"].is_null(), is_shared_integer);
}

#[test]
fn key_names_are_escaped_in_json() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.assert_replies(r#"SET "café\x22\xff" v"#);
    assert_eq!(run_json_audit(&server.get_url(), &[])["largest"][0]["key"], r#"café"\xff"#);
}

#[test]
fn report_matches_safe_audit() {
    let (server, mut client) =
        start_with_sample_keys(ServerBuilder::with_rules("user:* audit type hash"));
    client
        .assert_replies("SELECT 3")
        .populate_keys(50, "SADD tag:%:items a b c")
        .populate_keys(20, "SET page:% v EX 9000");
    let rules_file = TextFile::new("* repair ttl 1h type any");
    for (options, command) in [
        (&[][..], &["SAFE.AUDIT"][..]),
        (&["--match", "s*", "--db", "0"], &["SAFE.AUDIT", "MATCH", "s*", "DB", "0"]),
        (&["--rules", rules_file.path()], &["SAFE.AUDIT", "RULES", &rules_file.read_text()]),
    ] {
        let mut cli_report = run_json_audit(&server.get_url(), options);
        cli_report
            .as_object_mut()
            .unwrap()
            .retain(|name, _| !matches!(&**name, "address" | "notes"));
        let module_report = convert_reply_to_json(&cli_report, &client.run_args(command));
        assert_eq!(
            mask_volatile_fields(&cli_report),
            mask_volatile_fields(&module_report),
            "{command:?}"
        );
        let [cli_bytes, module_bytes] =
            [cli_report, module_report].map(|report| report["persistent-bytes"].as_f64().unwrap());
        assert!(
            (cli_bytes / module_bytes - 1.0).abs() < 0.15,
            "{cli_bytes} and {module_bytes} bytes"
        );
    }
}

/// RESP2 encodes a map as an array, so `template` determines which arrays become objects.
fn convert_reply_to_json(template: &Json, reply: &Reply) -> Json {
    match &reply.0 {
        redis::Value::Nil => Json::Null,
        redis::Value::Int(number) => json!(number),
        redis::Value::Array(_) if template.is_object() => {
            let convert_field = |pair: &[Reply]| {
                (pair[0].to_text(), convert_reply_to_json(&template[pair[0].to_text()], &pair[1]))
            };
            reply.get_items().chunks(2).map(convert_field).collect()
        }
        redis::Value::Array(_) => {
            reply.get_items().iter().map(|item| convert_reply_to_json(&template[0], item)).collect()
        }
        _ => json!(reply.to_text()),
    }
}

/// Masks the fields that depend on timing or on which keys were sampled.
fn mask_volatile_fields(report: &Json) -> Json {
    let is_volatile_field = |name: &str| {
        name.ends_with("bytes")
            || ["ttl", "idle", "sample", "time", "used-memory", "bytes-by-advice"].contains(&name)
    };
    match report {
        Json::Array(items) => items.iter().map(mask_volatile_fields).collect(),
        Json::Object(fields) => {
            let convert_field = |(name, value): (&String, &Json)| match name.as_str() {
                // After the first, the keys are of equal size.
                "largest" => (name.clone(), value[0]["type"].clone()),
                _ if is_volatile_field(name) => (name.clone(), json!(value.is_null())),
                _ => (name.clone(), mask_volatile_fields(value)),
            };
            fields.iter().map(convert_field).collect()
        }
        scalar_value => scalar_value.clone(),
    }
}

#[test]
fn replica_is_audited_only_while_its_link_is_up() {
    let (mut primary, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&primary);
    assert_eq!(
        get_key_counts(&run_json_audit(&replica.get_url(), &[])),
        [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]
    );
    assert_eq!(primary.connect().get_info_field("commandstats", "cmdstat_scan"), None);

    primary.kill();
    let mut client = replica.connect();
    wait_until("the link is down", || {
        client.get_info_field("replication", "master_link_status").unwrap() == "down"
    });
    create_cli_command(&["audit", &replica.get_url()])
        .run()
        .assert_error("master_link_status is not 'up'");
}

#[test]
fn audit_fails_on_a_lost_connection() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    let process = start_suspended_audit(&server, &[]);
    client.assert_replies("CLIENT KILL TYPE normal");
    process.resume_until_exit().assert_error("the connection was lost");
}

#[test]
fn sigint_aborts_the_audit_without_a_report() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let process = start_suspended_audit(&server, &[]);
    process.send_signal("INT");
    process.resume_until_exit().assert_output(130, "", "safestr: interrupted…");
}

#[test]
fn audit_continues_after_it_is_suspended_in_a_read() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    let process = client.run_in_lockstep(|_| {
        let process = create_cli_command(&["audit", &server.get_url()]).start();
        wait_until("the tool has a socket", || {
            process
                .list_open_files()
                .iter()
                .any(|path| path.to_string_lossy().starts_with("socket:"))
        });
        // The server is blocked, so the tool waits for its first reply.
        for signal_name in ["STOP", "CONT"].repeat(5) {
            process.send_signal(signal_name);
        }
        process
    });
    process.wait_for_exit().assert_output(0, "702 keys…", "");
}

#[test]
fn sighup_stops_an_audit_unless_it_runs_under_nohup() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    for (wrapper, exit_code, stdout, stderr) in [
        (&["nohup"][..], 0, "702 keys…", ""),
        (&["env", "--default-signal=HUP"], 130, "", "safestr: interrupted…"),
    ] {
        let process = start_suspended_audit(&server, wrapper);
        process.send_signal("HUP");
        process.resume_until_exit().assert_output(exit_code, stdout, stderr);
    }
}

#[test]
fn audit_fails_on_an_unreadable_database() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 3\nSET other v");
    assert_eq!(get_key_counts(&run_json_audit(&server.get_url(), &["--db", "15"])), [0, 0]);
    assert_eq!(get_key_counts(&run_json_audit(&format!("{}?db=3", server.get_url()), &[])), [1, 1]);
    create_cli_command(&["audit", &server.get_url(), "--db", "99"])
        .run()
        .assert_error("database 99…out of range");
    create_cli_command(&["audit", &format!("{}/16", server.get_url())])
        .run()
        .assert_error("database 16…out of range");

    server.connect_as_user("reader", "~* +scan +type +pttl");
    let reader_url = format!("redis://reader:secret@{}/3", server.get_address());
    create_cli_command(&["audit", &reader_url]).run().assert_error("database 3…NOPERM");
}
