//! The advice of `audit`, and the options that act on it.

use safestr_core::audit::{LIBRARIES, Sign};
use safestr_testkit::*;
use serde_json::{Value as Json, json};

use crate::harness::*;

fn get_advice(report: &Json, pattern: &str) -> Json {
    let shape = find_unruled_shape(report, pattern);
    json!([shape["advice"], shape["evidence"]])
}

#[test]
fn idle_times_are_evidence() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let payload = client.assert_replies("SET k value").run_command("DUMP k").to_bytes();
    for index in 0..40 {
        for (prefix, idle_seconds) in [("cache", "4000000"), ("user", "4000000"), ("csrf", "60")] {
            let name = format!("{prefix}:{index}");
            client.run_args(&[
                b"RESTORE",
                name.as_bytes(),
                b"0",
                &payload,
                b"IDLETIME",
                idle_seconds.as_bytes(),
            ]);
        }
    }
    let report = run_json_audit(&server.get_url(), &[]);
    assert_eq!(get_advice(&report, "cache:*"), json!(["leak", ["disposable-name", "long-idle"]]));
    assert_eq!(get_advice(&report, "user:*"), json!(["unknown", ["long-idle"]]));
    assert_eq!(get_advice(&report, "csrf:*"), json!(["unknown", ["disposable-name", "in-use"]]));
    assert_eq!(find_unruled_shape(&report, "user:*")["idle-histogram"][">=30d"], 40);
}

#[test]
fn hashes_with_unreadable_field_ttls_are_not_classified_as_a_leak() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.populate_keys(60, "HSET cache:% f v").populate_keys(30, "EXPIRE cache:% 600");
    let has_field_ttls = !client.run_command("HEXPIRE cache:50 600 FIELDS 1 f").is_error();
    assert_eq!(get_advice(&run_json_audit(&server.get_url(), &[]), "cache:*")[0], "leak");
    for (user, denied_command) in [("a", "-hscan"), ("b", "-client")] {
        server.connect_as_user(user, &format!("~* +@all {denied_command}"));
        let report =
            run_json_audit(&format!("redis://{user}:secret@{}", server.get_address()), &[]);
        assert_eq!(
            get_advice(&report, "cache:*")[0],
            if has_field_ttls { "unknown" } else { "leak" }
        );
    }
}

#[test]
fn cli_audit_uses_module_observations() {
    let (server, mut client) =
        start_with_sample_keys(ServerBuilder::with_rules("sess:* audit grace 0"));
    server.connect_as_user("reader", "~* +@all -slowlog");
    let (reader_url, empty_rules_file) =
        (format!("redis://reader:secret@{}", server.get_address()), TextFile::new(""));
    let audit_sessions = |url: &str| {
        get_advice(&run_json_audit(url, &["--rules", empty_rules_file.path()]), "sess:*")
    };
    assert_eq!(audit_sessions(&reader_url)[0], "leak");

    client.assert_replies("PERSIST sess:2199 => 1").wait_until_idle();
    assert_eq!(
        audit_sessions(&server.get_url()),
        json!(["keep", ["some-ttl", "short-lived-name", "persisted"]])
    );
    assert_eq!(
        audit_sessions(&reader_url),
        json!(["unknown", ["some-ttl", "short-lived-name", "unread-observations"]])
    );
}

#[test]
fn server_section_shows_cached_scripts_and_a_volatile_policy() {
    let builder =
        ServerBuilder::without_module().with_config("maxmemory 1gb\nmaxmemory-policy volatile-lru");
    let (server, mut client) = builder.start_and_connect();
    // One large script would leave a query buffer of its own size.
    for index in 0..17 * 16 {
        client.run_args(&[
            "SCRIPT",
            "LOAD",
            &format!("return {index} -- {}", "x".repeat(64 << 10)),
        ]);
    }
    let section = &run_json_audit(&server.get_url(), &[])["server"];
    assert_eq!(
        json!([section["maxmemory"], section["maxmemory-policy"]]),
        json!([1 << 30, "volatile-lru"])
    );
    assert!(
        section["other-bytes"].as_u64() > Some(17 << 20)
            && section["other-bytes"] == section["used-memory"]
    );
    let expected =
        "…is not in keys, so no TTL frees it; … is in cached scripts.\nUnder volatile-lru, …";
    create_cli_command(&["audit", &server.get_url()]).run().assert_output(0, expected, "");
}

#[test]
fn json_lists_every_shape_unless_top_limits_it() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    for word in ('a'..='f').flat_map(|first_letter| {
        ('a'..='f').map(move |second_letter| format!("x{first_letter}{second_letter}"))
    }) {
        client.populate_keys(9, &format!("SET {word}:% v"));
    }
    for (options, expected) in [(&[][..], [36, 0]), (&["--top", "5"], [5, 31])] {
        let report = run_json_audit(&server.get_url(), options);
        assert_eq!(
            json!([report["unruled"].as_array().unwrap().len(), report["more-unruled"]]),
            json!(expected)
        );
    }
    create_cli_command(&["audit", &server.get_url(), "--top", "-"]).run().assert_output(
        2,
        "",
        "…positive integer or 'all'…",
    );
}

#[test]
fn emitted_rules_sweep_only_the_leak_after_the_documented_edit() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::with_rules(""));
    client.populate_keys(20, "SET rq:lock:% v");
    let (file, url) = (TextFile::new(""), server.get_url());
    let emit_rules =
        || create_cli_command(&["audit", &url, "--emit-rules", file.path(), "--top", "1"]).run();
    for _ in 0..2 {
        emit_rules().assert_output(
            0,
            &format!("…\nsafestr sweep {} <url> --dry-run", file.path()),
            "",
        );
    }
    let text = file.read_text();
    let expected = "…\nsess:* audit ttl 30m\n…\nrq:lock:* exempt\n…\n# user:*:profile audit ttl 30d type hash renew\n…";
    assert!(matches_pattern(&text, expected), "{text}");

    std::fs::write(
        file.path(),
        text.replace("\nsess:* audit ttl 30m", "\nsess:* repair ttl 30m sweep"),
    )
    .unwrap();
    emit_rules().assert_error("is not the unedited output of --emit-rules");
    create_cli_command(&["apply", file.path(), &url]).run().assert_output(0, "…", "…");
    wait_until("the sweep ends", || client.get_module_stat("swept") == 300);
    assert_eq!(
        get_key_counts(&run_json_audit(&url, &["--fail-on", "leak"]))[1],
        SAMPLE_PERSISTENT_COUNT + 20 - 300
    );
}

#[test]
fn fail_on_leak_counts_every_shape_that_is_not_exempt() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    for (rules, exit_code, stderr) in [
        ("", 1, "safestr: --fail-on leak: leaks hold 300 keys"),
        ("sess:* audit", 1, "safestr: --fail-on leak…"),
        ("sess:* exempt", 0, ""),
    ] {
        let file = TextFile::new(rules);
        create_cli_command(&[
            "audit",
            &server.get_url(),
            "--fail-on",
            "leak",
            "--rules",
            file.path(),
        ])
        .run()
        .assert_output(exit_code, "702 keys…", stderr);
    }
}

#[test]
fn manual_lists_every_sign_and_library() {
    let page = read_project_file("docs/commands.md");
    for sign in Sign::ALL {
        let row = format!(
            "| `{}` | {} |",
            sign.code(),
            if sign.is_against_leak() { "against" } else { "for" }
        );
        assert!(page.contains(&row), "no {row}");
    }
    assert_eq!(
        LIBRARIES.iter().map(|library| library.name).find(|name| !page.contains(name)),
        None
    );
}
