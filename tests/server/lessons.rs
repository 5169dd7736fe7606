//! Common teaching examples, run as a restricted user on a server with AOF and no default user.

use safestr_testkit::*;

fn assert_lesson(script: &str) {
    let config = format!(
        "appendonly yes\nuser default off\nuser shop on >pw +@read +@write +@connection ~shop:* {MODULE_ACL_GRANT}"
    );
    let server =
        ServerBuilder::with_rules("shop:session:* reject ttl 30m").with_config(&config).start();
    server.connect().assert_replies("AUTH shop pw").assert_replies(script);
}

#[test]
fn set_conditions_control_the_write() {
    assert_lesson(
        "SET shop:k v1 NX => OK\nSET shop:k v1 NX => nil\nSET shop:k v2 XX GET => \"v1\"",
    );
}

#[test]
fn plain_set_drops_a_session_ttl_unless_a_rule_rejects_it() {
    assert_lesson(
        r#"SET shop:k a EX 45
        SET shop:k b
        STR.INSPECT shop:k => […"ttl-class", "persistent"…]
        SET shop:k c XX KEEPTTL
        STR.INSPECT shop:k => […"ttl-class", "persistent"…]
        SET shop:session:1 a EX 45
        SET shop:session:1 b => -TTLPOLICY…
        STR.INSPECT shop:session:1 => […"ttl-class", "expiring"…]"#,
    );
}

#[test]
fn compare_and_set_and_delete_check_the_value() {
    assert_lesson(
        "SET shop:k a
        SET shop:k b IFEQ a => OK
        SET shop:k c IFEQ a => nil
        SET shop:new c IFEQ a => nil
        EXISTS shop:new => 0
        SET shop:new c IFNE a => OK
        DELEX shop:k IFEQ a => 0
        DELEX shop:k IFEQ b => 1",
    );
}

#[test]
fn expired_lock_owner_cannot_release_the_next_lock() {
    assert_lesson(
        r#"SET shop:lock first NX PXAT 1 => OK
        SET shop:lock second NX EX 30 => OK
        DELEX shop:lock IFEQ first => 0
        GET shop:lock => "second""#,
    );
}

#[test]
fn digest_matches_the_ifdeq_condition() {
    assert_lesson(
        r#"SET shop:k "Hello world"
        DIGEST shop:k => "b6acb9d84a38ff74"
        SET shop:k x IFDEQ b6acb9d84a38ff74 => OK"#,
    );
}

#[test]
fn msetex_writes_several_keys_with_one_ttl() {
    assert_lesson(
        "MSETEX 2 shop:a 1 shop:b 2 EX 300 => 1
        MSETEX 2 shop:a 1 shop:c 2 EX 300 NX => 0
        MSETEX 2 shop:a 1 shop:c 2 EX 300 XX => 0
        MSETEX 2 shop:a 1 shop:b 2 EX 300 XX => 1
        TTL shop:b => ~300",
    );
}

#[test]
fn inspect_shows_each_string_encoding() {
    let (embstr_len, raw_len) = if get_server_version().redis_version >= (8, 2)
        || get_server_version().valkey_version.is_some()
    {
        (20, 200)
    } else {
        (44, 45)
    };
    let format_encoding_check =
        |name| format!("STR.INSPECT shop:k => […\"encoding\", \"{name}\"…]");
    let format_set = |length| format!("SET shop:k {} IFNE x", "v".repeat(length));
    let append_command = "APPEND shop:k x".into();
    let steps = [
        "SET shop:k 42".into(),
        format_encoding_check("int"),
        format_set(raw_len),
        format_encoding_check("raw"),
        format_set(embstr_len),
        format_encoding_check("embstr"),
        append_command,
        format_encoding_check("raw"),
    ];
    assert_lesson(&steps.join("\n"));
}

#[test]
fn increx_limits_logins_to_five_in_15_minutes() {
    let format_login_attempt =
        |reply: String| format!("INCREX shop:k UBOUND 5 EX 900 ENX => {reply}\n");
    let replies = (1..=5).map(|count| format!("[{count}, 1]")).chain(["[5, 0]".into()]);
    assert_lesson(&(replies.map(format_login_attempt).collect::<String>() + "TTL shop:k => ~900"));
}

#[test]
fn getdel_consumes_a_code_and_getex_extends_a_session() {
    assert_lesson(
        r#"SET shop:limit 1 NX EX 60 => OK
        SET shop:code 123456 EX 300
        GETDEL shop:code => "123456"
        GETDEL shop:code => nil
        SET shop:session:1 me EX 60
        GETEX shop:session:1 EX 7200 => "me"
        TTL shop:session:1 => ~7200"#,
    );
}

#[test]
fn idempotency_token_keeps_its_ttl_only_with_keepttl() {
    assert_lesson(
        r#"SET shop:k init EX 600
        SET shop:k processing XX GET => "init"
        TTL shop:k => -1
        SET shop:k init EX 600
        SET shop:k processing IFEQ init KEEPTTL => OK
        TTL shop:k => ~600"#,
    );
}
