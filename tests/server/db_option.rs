//! The rule option `db`.

use safestr_testkit::*;

#[test]
fn rule_with_db_applies_only_to_that_database() {
    let rules = "k:* reject ttl 10m grace 0 db 1; f:* repair ttl 10m grace 0; f:* exempt db 2";
    let (_server, mut client) = Server::start_with_rules(rules);
    for (db, expected_reply, expected_repair_ttl) in
        [(0, "OK", "~600"), (1, "-TTLPOLICY…", "~600"), (2, "OK", "-1")]
    {
        client.assert_replies(&format!(
            "SELECT {db}\nSET k:1 v => {expected_reply}\nMSET k:2 v => {expected_reply}\nINCR k:3\nINCR f:1"
        ));
        let expected_reject_ttl = if db == 1 { "~600" } else { "-1" };
        client.wait_until_idle().assert_replies(&format!(
            "TTL k:3 => {expected_reject_ttl}\nTTL f:1 => {expected_repair_ttl}"
        ));
    }
    client.assert_replies(
        r#"STR.INSPECT f:1 => …"exempt"]
        SAFE.POLICY LIST => [[…"db", 1, "renew", 0], […"db", nil, "renew", 0], […"db", 2, "renew", 0]]
        SAFE.POLICY DEL k:* => 0
        SAFE.POLICY DEL k:* DB x => -ERR 'x' is not the number of a database
        SAFE.POLICY DEL k:* db 1 => 1
        SAFE.POLICY SET k:* repair ttl 10m max 10m db 2 sweep"#,
    );
    assert!((540..=600).contains(&client.wait_until_idle().run_command("TTL k:1").as_integer()));
    client.assert_replies("SELECT 0\nTTL k:1 => -1");
}
