//! `STR.INSPECT`.

use safestr_testkit::*;

#[test]
fn inspect_reports_each_encoding_and_ttl_class() {
    let (_server, mut client) = Server::start_with_rules("");
    for (value, encoding) in
        [("42".into(), "int"), ("short".into(), "embstr"), ("x".repeat(300), "raw")]
    {
        for (option, ttl_class) in [("", "persistent"), ("EX 100", "expiring")] {
            client.assert_replies(&format!("SET k {value} {option}"));
            let report = client.run_command("STR.INSPECT k");
            let expected = format!(r#""string" "{encoding}" {} "{ttl_class}""#, value.len());
            assert_eq!(report.format_fields("type encoding length ttl-class"), expected);
            assert_eq!(report.get_field("memory"), client.run_command("MEMORY USAGE k"));
            let pttl_range = if option.is_empty() { -1..=-1 } else { 1..=100_000 };
            assert!(pttl_range.contains(&report.get_field("pttl").as_integer()), "{report}");
            client.assert_replies(&format!("OBJECT ENCODING k => \"{encoding}\""));
        }
    }
}

#[test]
fn inspect_returns_a_map_in_a_fixed_order() {
    let (_server, mut client) = Server::start_with_rules("");
    let array_reply = r#"["type", "none", "encoding", nil, "length", 0, "memory", nil, "ttl-class", "missing", "pttl", -2, "rule", nil, "mode", nil, "verdict", "no-rule"]"#;
    client.assert_replies(&format!("STR.INSPECT k => {array_reply}\nHELLO 3"));
    let map_pattern = r#"{"type": "none", "encoding": nil, …"verdict": "no-rule"}"#;
    client.assert_replies(&format!(
        "STR.INSPECT k => {}",
        if get_server_version().redis_version >= (7, 0) { map_pattern } else { array_reply }
    ));
}

#[test]
fn inspect_reports_the_rule_verdict() {
    let (_server, mut client) = Server::start_with_rules("a:* audit max 1h; a:free* exempt");
    client.assert_replies(
        "SET a:ok v EX 9\nSET a:bare v\nSET a:long v EX 9999\nRPUSH a:list x y z\nSET a:free v",
    );
    for (key, expected) in [
        ("a:ok", r#""a:*" "audit" "ok" 1"#),
        ("a:missing", r#""a:*" "audit" "ok" 0"#),
        ("a:bare", r#""a:*" "audit" "no-ttl" 1"#),
        ("a:long", r#""a:*" "audit" "over-max" 1"#),
        ("a:list", r#""a:*" "audit" "other-type" 3"#),
        ("a:free", r#""a:free*" "exempt" "exempt" 1"#),
    ] {
        assert_eq!(
            client
                .run_command(&format!("STR.INSPECT {key}"))
                .format_fields("rule mode verdict length"),
            expected
        );
    }
}

#[test]
fn inspect_supports_the_newest_key_type() {
    let (_server, mut client) = Server::start_with_rules("* repair ttl 10m type any grace 0");
    let create_command =
        if get_server_version().redis_version >= (8, 8) { "ARSET k 0 a" } else { "XADD k * f v" };
    client.assert_replies(create_command).wait_until_idle().assert_replies("TTL k => ~600");
    assert_eq!(
        client.run_command("STR.INSPECT k").get_field("type").to_text(),
        client.run_command("TYPE k").to_text()
    );
}

#[test]
fn inspect_preserves_idle_time_and_frequency() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("SET k v");
    wait_until("the key is idle", || client.run_command("OBJECT IDLETIME k").as_integer() >= 2);
    client.assert_replies("STR.INSPECT k");
    assert!(client.run_command("OBJECT IDLETIME k").as_integer() >= 2);

    client.assert_replies("CONFIG SET maxmemory-policy allkeys-lfu\nCONFIG SET lfu-log-factor 0\nCONFIG SET lfu-decay-time 0");
    client
        .assert_replies("SET f v")
        .populate_keys(20, "STR.INSPECT f")
        .assert_replies("OBJECT FREQ f => 5");
}
