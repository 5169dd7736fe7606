//! The backported commands of Redis 8.4 and 8.8, in fixed cases. `differential` tests random cases.

use safestr_testkit::*;

#[test]
fn set_supports_value_and_digest_conditions() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"SET k a IFEQ a => nil
        SET k a IFDEQ b6acb9d84a38ff74 => nil
        SET k "Hello world" IFNE a => OK
        DIGEST k => "b6acb9d84a38ff74"
        SET k b IFDNE B6ACB9D84A38FF74 GET => "Hello world"
        set k b get ex 100 ifdeq B6ACB9D84A38FF74 => "Hello world"
        SET k c KEEPTTL IFNE a => OK
        TTL k => ~100
        SET k d IFEQ c => OK
        TTL k => -1
        SET k e NX GET => "d"
        SET new e GET NX => nil
        GET new => "e"
        SET k e IFNE x PXAT 1 => OK
        EXISTS k => 0
        SET new e IFDEQ short => -ERR must be exactly 16 hexadecimal characters
        SET new e IFNE a EX 0 => -ERR invalid expire time in 'set' command
        SET new e IFNE a IFEQ b => -ERR syntax error
        SET new e IFNE => -ERR syntax error
        RPUSH list a
        SET list e IFNE a => -WRONGTYPE…
        DIGEST list => -WRONGTYPE…
        DIGEST missing => nil"#,
    );
}

#[test]
fn set_does_not_reproduce_two_bugs_of_redis_8_8() {
    let (_server, mut client) = Server::start_with_rules("");
    let set_command = if get_server_version().redis_version >= (8, 4) { "SAFE.SET" } else { "SET" };
    client.assert_replies(&format!(
        "SET k a
        {set_command} k b IFNE x NX => -ERR syntax error
        {set_command} k b NX IFNE x => -ERR syntax error
        {set_command} k b IFDEQ short GET => -ERR must be exactly 16…
        PING => PONG"
    ));
}

#[test]
fn delex_deletes_conditionally() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"SET k "Hello world"
        DELEX k IFEQ other => 0
        DELEX k IFDNE b6acb9d84a38ff74 => 0
        DELEX k MAYBE x => -ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE
        DELEX k IFEQ => -ERR wrong number of arguments for 'delex' command
        DELEX k ifdeq b6acb9d84a38ff74 => 1
        DELEX k IFNE x => 0
        RPUSH list a
        DELEX list IFEQ a => -ERR Key should be of string type if conditions are specified
        DELEX list => 1"#,
    );
}

#[test]
fn msetex_sets_all_keys_or_none() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"MSETEX 2 a 1 b 2 EX 300 NX => 1
        MSETEX 2 b 3 c 3 NX => 0
        MSETEX 2 b 3 c 3 XX => 0
        MSETEX 2 a 4 b 5 keepttl xx => 1
        MGET a b c => ["4", "5", nil]
        TTL b => ~300
        OBJECT ENCODING a => "int"
        MSETEX 1 a 1 => 1
        TTL a => -1
        MSETEX 0 a 1 => -ERR invalid numkeys value…
        MSETEX 2 a 1 => -ERR …
        MSETEX 1 a 1 GET => -ERR syntax error"#,
    );
}

#[test]
fn increx_increments_within_bounds() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"INCREX n BYINT 7 EX 100 => [7, 7]
        INCREX n BYINT 7 UBOUND 10 EX 5 => [7, 0]
        INCREX n BYINT 7 UBOUND 10 SATURATE EX 5 ENX => [10, 3]
        TTL n => ~100
        OBJECT ENCODING n => "int"
        INCREX n PERSIST => [11, 1]
        TTL n => -1
        INCREX n PXAT 1 => [12, 1]
        EXISTS n => 0
        INCREX n ENX => -ERR ENX flag requires an expiration
        INCREX n LBOUND 2 UBOUND 1 => -ERR LBOUND can't be greater than UBOUND
        SET f 5.1
        INCREX f BYFLOAT 0.2 => ["5.3", "0.2"]
        INCREX f => -ERR value is not an integer or out of range
        SET f 1e30
        INCREX f BYFLOAT 1 UBOUND 0.5 SATURATE => ["0.5", …]
        HELLO 3
        INCREX f BYFLOAT 0.25 => [0.75d, 0.25d]"#,
    );
}

#[test]
fn expire_supports_conditions_and_expiretime_returns_the_deadline() {
    let (_server, mut client) = Server::start_with_rules("k reject ttl 1h max 36000d");
    client.assert_replies(
        r#"EXPIRE n 100 NX => 0
        EXPIRETIME n => -2
        RPUSH n a
        PEXPIRETIME n => -1
        EXPIRE n 100 XX => 0
        EXPIRE n 100 GT => 0
        EXPIREAT n 4000000000 lt => 1
        EXPIRE n 100 NX => 0
        PEXPIREAT n 4000000000000 GT => 0
        EVAL "return redis.call('PEXPIREAT', 'n', '4000000000501', 'XX', 'GT')" 0 => 1
        PEXPIRETIME n => 4000000000501
        EXPIRETIME n => 4000000001
        EXPIRE n 1 NX XX => -ERR NX and XX, GT or LT options at the same time are not compatible
        EXPIRE n 1 GT LT => -ERR GT and LT options at the same time are not compatible
        EXPIRE n 1 "so on" => -ERR Unsupported option so on
        PEXPIRE n -1 LT => 1
        EXISTS n => 0
        SET k v EX 9
        EXPIRE k 9999999999 GT => -TTLPOLICY…"#,
    );
}

#[test]
fn backport_works_in_transactions_scripts_and_functions() {
    let (_server, mut client) = Server::start_with_rules("");
    let lua_calls = "redis.call('SET', 'k', 'b', 'IFNE', 'x', 'GET'), redis.call('MSETEX', 1, 'n', 4, 'EX', 9), \
                 redis.call('INCREX', 'n'), #redis.call('DIGEST', 'n'), redis.call('DELEX', 'n', 'IFEQ', 5)";
    client.assert_replies(&format!(
        r#"MULTI
        SET k a IFNE x => QUEUED
        SET k b IFDEQ 0000000000000000
        INCREX n
        DELEX n IFEQ 1
        EXEC => [OK, nil, [1, 1], 1]
        EVAL "return {{{lua_calls}}}" 0 => ["a", 1, [5, 1], 16, 1]"#
    ));
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies(&format!(
            r##"FUNCTION LOAD "#!lua name=lib\nredis.register_function('f', function() return {{{lua_calls}}} end)"
            FCALL f 0 => ["b", 1, [5, 1], 16, 1]"##
        ));
    }
}

#[test]
fn native_forms_are_not_backported() {
    let builders = ["", "rename-command COMMAND \"\""]
        .map(|config| ServerBuilder::with_rules("").with_config(config));
    let expected = match (get_server_version().redis_version, get_server_version().valkey_version) {
        (_, Some((8, 1) | (9, 0))) => "set-ifne set-ifdeq set-ifdne delex digest msetex increx",
        (_, Some((9, 1))) => "set-ifne set-ifdeq set-ifdne delex digest increx",
        ((6, _), _) => {
            "set-ifeq set-ifne set-ifdeq set-ifdne set-nx-get expire-options \
             delex digest msetex increx expiretime pexpiretime"
        }
        ((8, 4..=6), _) => "increx",
        ((8, 8..), _) => "none",
        _ => "set-ifeq set-ifne set-ifdeq set-ifdne delex digest msetex increx",
    };
    for builder in builders {
        let (_server, mut client) = builder.start_and_connect();
        assert_eq!(client.get_info_field("safestr", "safestr_backported").unwrap(), expected);
        client.assert_replies("SET k a IFEQ a");
        let is_command_routed =
            client.get_info_field("commandstats", "cmdstat_safe.route.set").is_some();
        assert_eq!(is_command_routed, expected.contains("set-ifeq"));
    }
}

#[test]
fn concurrent_compare_and_set_loses_no_update() {
    let (server, mut client) = Server::start_with_rules("n reject ttl 1h");
    client.assert_replies("SET n 0 EX 3600");
    let increment_counter = |client: &mut Client, compares_digest: bool| loop {
        let replies = client.run_pipeline(&["MULTI", "GET n", "DIGEST n", "EXEC"].map(split_args));
        let [value, digest] = [0, 1].map(|index| replies[3].get_items()[index].to_text());
        let condition =
            if compares_digest { format!("IFDEQ {digest}") } else { format!("IFEQ {value}") };
        let next_value = value.parse::<u32>().unwrap() + 1;
        if client
            .run_command(&format!("SET n {next_value} {condition} KEEPTTL"))
            .matches_pattern("OK")
        {
            break;
        }
    };
    std::thread::scope(|scope| {
        for thread_index in 0..50 {
            let mut client = server.connect();
            scope.spawn(move || {
                (0..20).for_each(|_| increment_counter(&mut client, thread_index % 2 == 0))
            });
        }
    });
    client.assert_replies("GET n => \"1000\"\nTTL n => ~3600");
}
