//! The evidence that `audit` rules collect for the audit's advice.

use safestr_testkit::*;

fn get_advice(client: &mut Client, command: &str, pattern: &str) -> String {
    let report = client.run_command(command);
    let shapes = report.get_field("unruled").get_items();
    let shape = shapes.iter().find(|shape| shape.get_field("pattern").to_text() == pattern);
    shape.unwrap_or_else(|| panic!("no {pattern} in {report}")).format_fields("advice evidence")
}

/// An empty preview lists every shape as unruled.
const AUDIT_COMMAND: &str = "SAFE.AUDIT RULES \"\"";

#[test]
fn persist_under_a_wide_audit_rule_keeps_only_its_own_shape() {
    let (_server, mut client) =
        Server::start_with_rules("app:* audit grace 0; other:* repair ttl 1h");
    for name in ["pagecache", "usercache", "feedcache"] {
        client.populate_keys(60, &format!("SET app:%:{name} v EX 600"));
        client.populate_keys(20, &format!("SET app:%:{name} v"));
    }
    client.assert_replies(
        "PERSIST app:30:usercache => 1
        GETEX app:30:feedcache PERSIST
        DEL app:999:pagecache
        PERSIST app:3:pagecache => 0
        RENAME app:4:pagecache app:31:pagecache
        SET other:1 v EX 600
        PERSIST other:1 => 1",
    );
    client.wait_until_idle();
    assert_eq!(client.get_module_stat("observations"), 2);
    // The evidence outlasts the key and the rule.
    client.assert_replies("DEL app:30:usercache\nSAFE.POLICY DEL app:*");
    for (name, expected) in [
        ("pagecache", r#""leak" ["mostly-ttl", "disposable-name"]"#),
        ("usercache", r#""keep" ["mostly-ttl", "disposable-name", "persisted"]"#),
        ("feedcache", r#""keep" ["mostly-ttl", "disposable-name", "persisted"]"#),
    ] {
        assert_eq!(get_advice(&mut client, AUDIT_COMMAND, &format!("app:*:{name}")), expected);
    }
    client.assert_replies(
        r#"SAFE.LOG OBSERVATIONS => [["behavior", "persisted", "key", "app:30:usercache", "db", 0, "type", "string", "count", 1], …]
        SAFE.LOG RESET
        SAFE.LOG OBSERVATIONS => []"#,
    );
}

#[test]
fn keys_recreated_after_expiry_are_classified_as_a_leak() {
    let (_server, mut client) = Server::start_with_rules("app:* audit grace 0");
    // Only the write itself deletes an expired key, which every server reports.
    client.assert_replies("DEBUG SET-ACTIVE-EXPIRE 0");
    for (name, removal_command) in
        [("stock", "PEXPIRE app:%:stock 1"), ("total", "DEL app:%:total")]
    {
        client
            .populate_keys(40, &format!("SET app:%:{name} 5 EX 600"))
            .populate_keys(5, removal_command);
        sleep_ms(10);
        client.populate_keys(5, &format!("DECR app:%:{name}"));
    }
    client.wait_until_idle();
    assert_eq!(
        get_advice(&mut client, AUDIT_COMMAND, "app:*:stock"),
        r#""leak" ["mostly-ttl", "recreated"]"#
    );
    assert_eq!(
        get_advice(&mut client, AUDIT_COMMAND, "app:*:total"),
        r#""unknown" ["mostly-ttl", "few-persistent"]"#
    );
}

#[test]
fn undo_is_not_observed_as_the_application() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1h grace 0");
    client.populate_keys(20, "SET k:% v").wait_until_idle();
    client.assert_replies("SAFE.POLICY SET k:* audit\nSAFE.UNDO k:* => [\"restored\", 20, …]");
    client.wait_until_idle();
    client.assert_replies("SAFE.LOG OBSERVATIONS => []");
}
