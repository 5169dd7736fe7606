//! A backported write has the side effects of the built-in write, and a failed condition has none.

use safestr_testkit::*;

const READ_ONLY_SCRIPT: &str = "SET k x IFEQ other => nil
    SET k x IFDEQ 0000000000000000 => nil
    SAFE.SET k x NX GET
    DELEX k IFEQ other => 0
    DELEX k IFDEQ 0000000000000000 => 0
    MSETEX 2 fresh x k x NX => 0
    DIGEST k
    STR.INSPECT k";

/// The events that a script causes, as `event key`.
fn collect_events(server: &Server, script: &str) -> Vec<String> {
    let (mut client, mut subscriber) = (server.connect(), server.connect());
    let event_classes = if get_server_version().redis_version >= (7, 0) { "EAn" } else { "EA" };
    client.assert_replies(&format!("CONFIG SET notify-keyspace-events {event_classes}"));
    subscriber.assert_replies("PSUBSCRIBE __keyevent*");
    client.assert_replies(script).assert_replies("PUBLISH __keyevent:end end");
    let mut read_event = || {
        let message = subscriber.read_reply().get_items();
        Some(format!("{} {}", message[2].to_text().split_once(':')?.1, message[3].to_text()))
            .filter(|event| event != "end end")
    };
    std::iter::from_fn(&mut read_event).collect()
}

fn create_sample_values() -> Vec<String> {
    let lengths = [0, 1, 30, 39, 40, 41, 44, 45, 100, 112, 113, 256, 257, 5_000, 40_000];
    let numbers = ["42", "-7", "123456789012", "007", "1.5"].map(String::from);
    lengths.map(|length| "v".repeat(length)).into_iter().chain(numbers).collect()
}

#[test]
fn encoding_and_memory_usage_match_builtin_set() {
    let (_server, mut client) = Server::start_with_rules("r* reject ttl 1h");
    for value in create_sample_values() {
        let old_value = "o".repeat(value.len());
        for (key, write_command) in [
            ("a", r#"SET a "VALUE" IFNE x EX 99"#),
            ("a", r#"SAFE.SET a "VALUE" IFEQ "OLD" EX 99"#),
            ("r", r#"SET r "VALUE""#),
            ("r", r#"GETSET r "VALUE""#),
            ("r", r#"MSET r "VALUE""#),
            ("a", r#"MSETEX 1 a "VALUE" EX 99"#),
        ] {
            // A key that has never had a TTL takes less memory on some servers.
            let native_write = if key == "r" || write_command.starts_with("MSETEX") {
                write_command
                    .replace(" r ", " n ")
                    .replace("MSETEX 1 a \"VALUE\" EX 99", "SET n \"VALUE\" EX 99")
            } else {
                r#"SET n "VALUE" EX 99"#.into()
            };
            let [actual, expected] =
                [(key, write_command), ("n", &native_write)].map(|(key, write_command)| {
                    let write_command =
                        write_command.replace("VALUE", &value).replace("OLD", &old_value);
                    let query = format!("OBJECT ENCODING {key}\nMEMORY USAGE {key}");
                    client.assert_replies(&format!(
                        "SET {key} \"{old_value}\" EX 99\nMULTI\n{write_command}\n{query}"
                    ));
                    client.run_command("EXEC").get_items()[1..].to_vec()
                });
            // A value of 32 KiB or more keeps the buffer that it arrived in, whose size varies.
            let compared_count = if value.len() < 32 * 1024 { 2 } else { 1 };
            assert_eq!(
                actual[..compared_count],
                expected[..compared_count],
                "{write_command} of {} bytes",
                value.len()
            );
        }
    }
}

#[test]
fn resized_value_has_the_encoding_and_memory_usage_of_builtin_set() {
    let (_server, mut client) = Server::start_with_rules("");
    let lengths = [2, 16, 44, 45, 200, 257, 300, 1_000, 1_018, 1_019, 1_152, 2_500, 8_192, 8_193];
    for (old_len, new_len) in
        lengths.into_iter().flat_map(|old_len| lengths.map(|new_len| (old_len, new_len)))
    {
        let (old_value, new_value) = ("o".repeat(old_len), "n".repeat(new_len));
        let [actual, expected] = [("a", "IFNE x"), ("b", "")].map(|(key, condition)| {
            client.assert_replies(&format!(
                "DEL {key}\nSET {key} {old_value} EX 9\nSET {key} {new_value} {condition} EX 99
                GET {key} => \"{new_value}\"
                TTL {key} => ~99"
            ));
            ["OBJECT ENCODING", "MEMORY USAGE"]
                .map(|query| client.run_command(&format!("{query} {key}")))
        });
        assert_eq!(actual, expected, "from {old_len} to {new_len} bytes");
    }
}

#[test]
fn same_length_write_changes_only_its_own_key() {
    let (_server, mut client) = Server::start_with_rules("");
    let (old_value, new_value) = ("o".repeat(100), "n".repeat(100));
    client.assert_replies(&format!(
        r#"APPEND a old
        APPEND a er
        SAFE.SET a newer IFEQ older
        OBJECT ENCODING a => "embstr"
        CONFIG SET slowlog-log-slower-than 0
        MULTI
        MSETEX 2 a {old_value} b {old_value}
        SAFE.SET a {new_value} IFEQ {old_value} GET
        GET b
        EXEC => [1, "{old_value}", "{old_value}"]
        SLOWLOG GET 20 => …"b", "{old_value}"…
        SAFE.SET b {new_value} IFEQ {old_value} PXAT 1 => OK
        MGET a b => ["{new_value}", nil]"#
    ));
}

#[test]
fn events_match_the_builtin_commands() {
    let (server, _) = Server::start_with_rules("");
    let long_value = "v".repeat(500);
    let module_script = format!(
        "SAFE.SET a 1 IFNE x EX 99\nSET a 2 IFNE x\nSET a {long_value} IFNE x\nSET a {long_value} IFNE x EX 99\nDELEX a IFNE x
        INCREX a EX 99\nINCREX a BYFLOAT 0.5 PERSIST\nINCREX a BYFLOAT 9 UBOUND 2 SATURATE\nDEL a"
    );
    let builtin_script = format!(
        "SET a 1 EX 99\nSET a 2\nSET a {long_value}\nSET a {long_value} EX 99\nDEL a
        INCRBY a 1\nEXPIRE a 99\nINCRBYFLOAT a 0.5\nPERSIST a\nINCRBYFLOAT a 0.5\nDEL a"
    );
    assert_eq!(collect_events(&server, &module_script), collect_events(&server, &builtin_script));
}

#[test]
fn failed_condition_and_digest_have_no_side_effects() {
    let (server, mut client) = Server::start_with_rules("");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    let mut tracking_client = server.connect();
    tracking_client.assert_replies("HELLO 3\nCLIENT TRACKING on");
    for value in ["12345", "Other", &"v".repeat(500)] {
        client.assert_replies(&format!("SET k {value} EX 999"));
        let encoding = client.run_command("OBJECT ENCODING k");
        tracking_client.assert_replies("GET k\nWATCH k");
        stream.take_commands();

        assert_eq!(collect_events(&server, READ_ONLY_SCRIPT), [""; 0]);
        assert_eq!(stream.take_commands(), [""; 0]);
        assert_eq!(client.run_command("OBJECT ENCODING k"), encoding);
        tracking_client.assert_replies("MULTI => OK\nPING\nEXEC => [PONG]\nWATCH k");

        client.assert_replies(&format!("SET k {value} IFNE x"));
        assert_eq!(tracking_client.read_reply().to_string(), r#">invalidate [["k"]]"#);
        tracking_client.assert_replies("MULTI => OK\nPING\nEXEC => nil");
    }
}

#[test]
fn digest_registers_for_client_tracking() {
    let (server, mut client) = Server::start_with_rules("");
    let mut reader = server.connect();
    client.assert_replies(&format!("SET k {}", "v".repeat(500)));
    reader.assert_replies("HELLO 3\nCLIENT TRACKING on\nDIGEST k");
    client.assert_replies("DELEX k");
    assert_eq!(reader.read_reply().to_string(), r#">invalidate [["k"]]"#);
}

#[test]
fn write_preserves_the_access_frequency() {
    // Without `maxmemory`, small integers are shared objects, with a shared access frequency.
    let config = "maxmemory 1gb\nmaxmemory-policy allkeys-lfu\nlfu-log-factor 0\nlfu-decay-time 0";
    let (_server, mut client) =
        ServerBuilder::with_rules("").with_config(config).start_and_connect();
    for value in ["7", "short", &"v".repeat(500)] {
        client.assert_replies(&format!("DEL k\nSET k {value}")).populate_keys(50, "GET k");
        client.assert_replies(&format!(
            "SAFE.SET k {value} IFEQ {value} EX 99 => OK\nMSETEX 1 k 1 EX 99\nINCREX k"
        ));
        assert!(client.run_command("OBJECT FREQ k").as_integer() > 55);
    }
}

#[test]
fn unconditional_write_counts_as_one_access() {
    let config = "maxmemory 1gb\nmaxmemory-policy allkeys-lfu\nlfu-log-factor 0\nlfu-decay-time 0";
    let (_server, mut client) =
        ServerBuilder::with_rules("").with_config(config).start_and_connect();
    for value in ["a", "b", "longer", "7", "a"] {
        client.assert_replies(&format!("SET builtin {value} EX 99\nSAFE.SET module {value} EX 99"));
    }
    assert_eq!(client.run_command("OBJECT FREQ module"), client.run_command("OBJECT FREQ builtin"));

    client.assert_replies("CONFIG SET maxmemory-policy allkeys-lru\nSET k a");
    wait_until("the key is idle", || client.run_command("OBJECT IDLETIME k").as_integer() >= 3);
    let replies = client.run_pipeline(&["SAFE.SET k b", "OBJECT IDLETIME k"].map(split_args));
    assert!(replies[0].matches_pattern("OK") && replies[1].as_integer() < 3, "{replies:?}");
}

#[test]
fn out_of_memory_refuses_writes_but_not_deletes() {
    let (_server, mut client) =
        Server::start_with_rules("k reject ttl 1h type hash; s reject ttl 1h");
    client.assert_replies(
        "SET k 1 EX 99
        CONFIG SET maxmemory 1
        SET k b IFNE x => -OOM…
        SAFE.SET k b EX 9 => -OOM…
        MSETEX 1 k b => -OOM…
        INCREX k => -OOM…
        GETEX s PERSIST => nil
        safe.route.string k b MSET => -OOM…
        PERSIST k => 1
        DIGEST k
        DELEX k IFEQ 1 => 1",
    );
}

#[test]
fn replicas_receive_builtin_commands_with_absolute_deadlines() {
    let (server, mut client) = Server::start_with_rules("fix:* repair ttl 10m grace 0");
    let mut stream = ReplicationStream::attach_to_primary(&server);
    let long_value = "v".repeat(500);
    for (backported_form, command, expected) in [
        (None, "SAFE.SET k a NX GET EX 600", "SET k a PXAT @"),
        (None, "SAFE.SET k b IFEQ a KEEPTTL", "SET k b KEEPTTL"),
        (None, "SAFE.SET k b PERSIST", "SET k b"),
        (
            None,
            &format!("SAFE.SET k {long_value} PX 600000"),
            &format!("SET k {long_value} PXAT @"),
        ),
        (
            None,
            &format!("SAFE.SET k {long_value} IFEQ {long_value} EX 600"),
            &format!("SET k {long_value} PXAT @"),
        ),
        (None, "SAFE.SET fix:1 a", "SET fix:1 a PXAT @"),
        (None, "INCR fix:2", "INCR fix:2; PEXPIREAT fix:2 @"),
        (Some("expire-options"), "EXPIRE k 600 XX", "PEXPIREAT k @"),
        (Some("expire-options"), "EXPIRE k 600 NX", ""),
        (Some("expire-options"), "EXPIRE k 0 LT", "DEL k"),
        (Some("set-ifne"), "SET k c IFNE x GET EX 600", "SET k c PXAT @"),
        (Some("set-ifne"), "SET k d IFNE x", "SET k d"),
        (Some("delex"), "DELEX k IFEQ d", "DEL k"),
        (Some("delex"), "DELEX k", ""),
        (Some("msetex"), "MSETEX 2 a 1 b 2 EX 600", "SET a 1 PXAT @; SET b 2 PXAT @"),
        (Some("msetex"), "MSETEX 3 c x c 1 c y", "SET c x; SET c 1; SET c y"),
        (Some("increx"), "INCREX n BYINT 9 UBOUND 5 SATURATE EX 600", "INCRBY n 5; PEXPIREAT n @"),
        (Some("increx"), "INCREX n UBOUND 5 EX 9", ""),
        (Some("increx"), "INCREX n BYFLOAT 0.5 PERSIST", "SET n 5.5 KEEPTTL; PERSIST n"),
    ] {
        let start_unix_seconds =
            client.run_command("TIME").get_items()[0].to_text().parse::<i64>().unwrap();
        client.assert_replies(command).wait_until_idle();
        let is_deadline = |arg: &str| {
            arg.parse::<i64>().is_ok_and(|deadline_ms| {
                (599..700).contains(&(deadline_ms / 1000 - start_unix_seconds))
            })
        };
        let actual = stream.take_commands().join(" ; ");
        let actual: Vec<_> =
            actual.split(' ').map(|arg| if is_deadline(arg) { "@" } else { arg }).collect();
        // The server decides how a native form is replicated.
        if backported_form.is_none_or(|form| client.is_backported(form)) {
            assert_eq!(actual.join(" ").replace(" ;", ";"), expected, "{command}");
        }
    }
}

#[test]
fn compliant_command_is_not_rewritten() {
    let (server, mut client) = Server::start_with_rules("* reject ttl 1h max 1d type any");
    let mut monitor = server.connect();
    monitor.assert_replies("MONITOR");
    client.assert_replies("CONFIG RESETSTAT");
    for command in
        ["SET k 1 EX 99", "INCR k", "SET k 2 KEEPTTL", "SETEX k 99 v", "EXPIRE k 0", "PEXPIRE k 99"]
    {
        client.assert_replies(command);
        let quoted_command = format!("\"{}\"", command.replace(' ', "\" \""));
        let line = monitor.read_reply().to_text();
        assert!(
            line.ends_with(&quoted_command) && line.contains(&client.get_local_address()),
            "{line}"
        );
    }
    client.wait_until_idle();
    assert!(!client.run_command("INFO commandstats").to_text().contains("safe."));
    assert_eq!(client.get_info_field("stats", "keyspace_hits").unwrap(), "0");
}

#[test]
fn no_touch_client_resets_no_idle_time() {
    let (_server, mut client) = Server::start_with_rules("");
    let payload = client.assert_replies("SET k old").run_command("DUMP k").to_bytes();
    // Redis before 7.2 rejects this command, and then every write resets the idle time.
    client.run_command("CLIENT NO-TOUCH on");
    let mut is_idle_after_write = |write_command: &str| {
        client.run_args(&[b"RESTORE", &b"k"[..], b"0", &payload, b"REPLACE", b"IDLETIME", b"500"]);
        client.assert_replies(write_command).run_command("OBJECT IDLETIME k").as_integer() >= 500
    };
    let expected = is_idle_after_write("SET k longer EX 99");
    for write_command in
        ["SET k longer IFNE x EX 99", "SAFE.SET k new EX 99", "MSETEX 1 k longer EX 99"]
    {
        assert_eq!(is_idle_after_write(write_command), expected, "{write_command}");
    }
}
