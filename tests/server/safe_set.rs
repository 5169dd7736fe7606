//! `SAFE.SET`, with a test for each row of its table in docs/commands.md.

use safestr_testkit::*;

const RULES: &str = "no:* reject ttl 30m max 1h; fix:* repair ttl 10m max 1h; see:* audit max 1h; \
                     no:free:* exempt; hash:* reject ttl 1m type hash";

#[test]
fn safe_set_under_reject_refuses_every_ttl_loss() {
    let (_server, mut client) = Server::start_with_rules(RULES);
    client.assert_replies(
        r#"SAFE.SET no:1 a => -TTLPOLICY keys matching 'no:*' need a TTL: add EX or PX
        SAFE.SET no:1 a XX => -TTLPOLICY…
        SAFE.SET no:1 a KEEPTTL => -TTLPOLICY …none to keep
        SAFE.SET no:1 a PERSIST => -TTLPOLICY …instead of PERSIST
        SAFE.SET no:1 a EX 3601 => -TTLPOLICY keys matching 'no:*' may live at most 1h…
        SAFE.SET no:1 a EXAT 99999999999 => -TTLPOLICY…
        EXISTS no:1 => 0
        SAFE.SET no:1 a EX 3600 => OK
        SAFE.SET no:1 b KEEPTTL IFEQ a GET => "a"
        TTL no:1 => ~3600
        MULTI
        SAFE.SET no:1 c
        EXEC => [-TTLPOLICY…]
        EVAL "return redis.pcall('SAFE.SET', KEYS[1], 'c')" 1 no:1 => -TTLPOLICY…
        GET no:1 => "b""#,
    );
}

#[test]
fn safe_set_under_repair_corrects_the_ttl() {
    let (_server, mut client) = Server::start_with_rules(RULES);
    client.assert_replies(
        "SAFE.SET fix:1 a NX => OK
        TTL fix:1 => ~600
        SAFE.SET fix:2 a KEEPTTL => OK
        TTL fix:2 => ~600
        SAFE.SET fix:2 a EX 99999 => OK
        SAFE.SET fix:2 a KEEPTTL => OK
        TTL fix:2 => ~3600
        SAFE.SET fix:2 a PERSIST => -TTLPOLICY…
        SAFE.SET fix:2 a NX => nil
        TTL fix:2 => ~3600",
    );
    assert_eq!((client.get_module_stat("repaired"), client.get_module_stat("refused")), (3, 1));
}

#[test]
fn safe_set_without_enforcement_refuses_only_to_drop_a_ttl() {
    let (_server, mut client) = Server::start_with_rules(RULES);
    for key in ["plain", "see:1", "no:free:1", "hash:1"] {
        client.assert_replies(&format!(
            "SAFE.SET {key} a KEEPTTL => OK
            SAFE.SET {key} a => OK
            SAFE.SET {key} a EX 99999 => OK
            SAFE.SET {key} b => -TTLPOLICY this write would drop the key's TTL…
            SAFE.SET {key} b IFEQ a GET => -TTLPOLICY…
            SAFE.SET {key} b NX => nil
            SAFE.SET {key} b IFEQ z => nil
            TTL {key} => ~99999
            SAFE.SET {key} b PERSIST GET => \"a\"
            TTL {key} => -1"
        ));
    }
}

#[test]
fn safe_set_has_the_grammar_of_set() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"SAFE.SET k => -ERR wrong number of arguments for 'safe.set' command
        SAFE.SET k v NX XX => -ERR syntax error
        SAFE.SET k v PERSIST EX 1 => -ERR syntax error
        SAFE.SET k v EX 0 => -ERR invalid expire time in 'safe.set' command
        SAFE.SET k v EX soon => -ERR value is not an integer or out of range
        safe.set "k\x00\xff" "Hello world" nx get => nil
        SAFE.SET "k\x00\xff" "\x00\xfe" px 100000 ifdeq b6acb9d84a38ff74 => OK
        GET "k\x00\xff" => "\x00\xfe"
        RPUSH list a
        SAFE.SET list v IFEQ a => -WRONGTYPE…
        SAFE.SET list v => OK"#,
    );
}
