//! The workflow from `SAFE.AUDIT` through the preview to a sweep. The core's tests cover more
//! keyspaces.

use safestr_testkit::*;

/// Runs `lua_body` for each `n` from 1 to `count`, with `id` set to the SHA-1 of `n`.
fn run_lua_loop(client: &mut Client, count: usize, lua_body: &str) {
    let script = format!("for n = 1, {count} do local id = redis.sha1hex(n) {lua_body} end");
    assert!(!client.run_args(&["EVAL", &script, "0"]).is_error(), "{lua_body}");
}

fn sweep_with_rule(client: &mut Client, rule: &str) {
    let mut command = vec!["SAFE.POLICY", "SET"];
    let enforcing_rule = rule.replace(" audit", " repair sweep");
    command.extend(enforcing_rule.split(' '));
    assert_eq!(client.run_args(&command).to_string(), "OK", "{rule}");
    wait_until("the sweep ends", || client.get_module_stat("sweep_running") == 0);
}

#[test]
fn sweeping_the_proposed_rules_changes_only_the_leaks() {
    let (_server, mut client) = Server::start_with_rules("");
    let session_write = "redis.call('SET', 't:' .. n % 200 .. ':sess:' .. id, 'v'";
    run_lua_loop(&mut client, 6_000, &format!("{session_write})"));
    run_lua_loop(&mut client, 2_000, &format!("{session_write}, 'EX', 1800)"));
    client
        .populate_keys(200, "MSET t:%:invoice_seq 7 t:%:plan gold")
        .populate_keys(200, "HSET t:%:config f v");
    run_lua_loop(&mut client, 150, "redis.call('RPUSH', id .. '.reply.celery.pidbox', 'v')");
    client.assert_replies("RPUSH celery task\nSADD _kombu.binding.reply.celery.pidbox route");
    let java_key_write = r"redis.call('SET', '\172\237\0\5t\0' .. string.char(6 + #tostring(n)) .. 'cache:' .. n, 'v'";
    run_lua_loop(&mut client, 1_200, &format!("{java_key_write})"));
    run_lua_loop(&mut client, 100, &format!("{java_key_write}, 'EX', 3600)"));
    client.assert_replies("SELECT 3");
    run_lua_loop(&mut client, 500, &format!("{session_write})"));

    let shapes = client.run_command("SAFE.AUDIT").get_field("unruled").get_items();
    let leaking_shapes =
        shapes.iter().filter(|shape| shape.get_field("advice").to_text() == "leak");
    let rules: Vec<_> = leaking_shapes.map(|shape| shape.get_field("rule").to_text()).collect();
    let expected = [
        "t:*:sess:* audit ttl 30m db 0",
        r"\xac\xed\x00\x05t\x00?cache:* audit ttl 1h",
        "*.reply.celery.pidbox audit ttl 1h type list renew",
    ];
    assert_eq!(rules, expected);
    rules.iter().for_each(|rule| sweep_with_rule(&mut client, rule));

    assert_eq!(client.get_module_stat("swept"), 4_000 + 1_100 + 150);
    let final_report = client.run_command("SAFE.AUDIT");
    assert_eq!(final_report.get_field("persistent").as_integer(), 600 + 2 + 500);
    assert!(
        final_report
            .get_field("unruled")
            .get_items()
            .iter()
            .all(|shape| shape.get_field("advice").to_text() != "leak")
    );
}

#[test]
fn preview_lists_the_rarest_shape_first_and_installs_no_rule() {
    let (_server, mut client) = Server::start_with_rules("other:* audit");
    run_lua_loop(&mut client, 20_000, "redis.call('SET', 'sess:' .. id, 'v')");
    client.assert_replies("SET sess:counter 7\nSET sess:lock v EX 60");
    let preview_command = "SAFE.AUDIT RULES \"sess:* repair ttl 1h db 0 sweep\"";
    let rules = client.run_command(preview_command).get_field("rules").get_items();
    let counts = rules[0].format_fields("pattern db keys no-ttl expiring more-shapes");
    assert_eq!((rules.len(), &*counts), (1, r#""sess:*" 0 20002 20001 1 0"#));
    let shapes = rules[0].get_field("shapes").get_items();
    assert_eq!(shapes[0].format_fields("sample keys changed"), r#""sess:counter" 1 1"#);
    assert_eq!((shapes.len(), shapes[1].get_field("changed").as_integer()), (2, 20_000));

    let lines = client.run_command(&format!("{preview_command} TEXT")).get_items();
    let heading_index =
        lines.iter().position(|line| line.to_text().starts_with("Sweep of sess:* db 0"));
    assert!(lines[heading_index.unwrap() + 1].to_text().starts_with("sess:counter "), "{lines:#?}");
    client.assert_replies("TTL sess:counter => -1");
    assert_eq!(
        client.run_command("SAFE.AUDIT").get_field("rules").get_items()[0]
            .get_field("pattern")
            .to_text(),
        "other:*"
    );
}

#[test]
fn keys_of_a_type_outside_their_rule_are_listed_as_unruled() {
    let (_server, mut client) = Server::start_with_rules("cart:* audit");
    client.populate_keys(10_000, "HSET cart:% f v");
    let report = client.run_command("SAFE.AUDIT");
    assert_eq!(
        report.get_field("rules").get_items()[0].get_field("other-type").as_integer(),
        10_000
    );
    let shape = report.get_field("unruled").get_items()[0].format_fields("pattern persistent rule");
    assert_eq!(shape, r#""cart:*" 10000 "cart:* audit ttl 30d type hash renew""#);
}

#[test]
fn audit_lists_the_largest_keys_with_or_without_a_ttl() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("DEBUG POPULATE 100000");
    run_lua_loop(&mut client, 2_000, "redis.call('RPUSH', 'backlog', id:rep(100))");
    run_lua_loop(&mut client, 20_000, "redis.call('SADD', 'online', id)");
    client.assert_replies("EXPIRE online 600");
    let report = client.run_command("SAFE.AUDIT");
    let largest_keys = report.get_field("largest").get_items();
    assert_eq!(largest_keys.len(), 10);
    assert_eq!(
        largest_keys[0].format_fields("key db type length pttl"),
        r#""backlog" 0 "list" 2000 -1"#
    );
    assert_eq!(largest_keys[1].format_fields("key type length"), r#""online" "set" 20000"#);
    assert!(
        largest_keys[0].get_field("bytes").as_integer() > 7_000_000
            && largest_keys[1].get_field("pttl").as_integer() > 0
    );
    let expiring_shape = &report.get_field("expiring").get_items()[0];
    assert_eq!(expiring_shape.get_field("expiring-bytes"), largest_keys[1].get_field("bytes"));
}

#[test]
fn sizes_include_key_names() {
    let (_server, mut client) = Server::start_with_rules("");
    let long_prefix = "k".repeat(200);
    client
        .populate_keys(100, &format!("SET {long_prefix}:% v"))
        .populate_keys(100, &format!("HSET {long_prefix}:%:h f v"));
    for shape in client.run_command("SAFE.AUDIT").get_field("unruled").get_items() {
        assert!((22_000..40_000).contains(&shape.get_field("bytes").as_integer()), "{shape}");
    }
}

#[test]
fn db_option_selects_a_database_and_invalid_options_are_refused() {
    let (_server, mut client) = Server::start_with_rules("");
    client.populate_keys(30, "SET k:% v").assert_replies("SELECT 2").populate_keys(20, "SET k:% v");
    let report = client.run_command("SAFE.AUDIT DB 2");
    assert_eq!(report.get_field("keys").as_integer(), 20);
    assert_eq!(
        report.get_field("unruled").get_items()[0].format_fields("db rule"),
        r#"2 "k:* audit db 2""#
    );
    client.assert_replies(
        "SAFE.AUDIT DB 16 => -ERR DB index is out of range
        SAFE.AUDIT DB x => -ERR 'x' is not the number of a database
        SAFE.AUDIT RULES => -ERR syntax error
        SAFE.AUDIT RULES \"k:* repair\" => -ERR rule 1 'k:*': 'repair' needs a ttl…",
    );
}

#[test]
fn idle_is_nil_under_an_lfu_policy() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("SET k v");
    let mut get_idle_time =
        || client.run_command("SAFE.AUDIT").get_field("unruled").get_items()[0].get_field("idle");
    wait_until("the key is idle", || get_idle_time().as_integer() >= 1);
    client.assert_replies("CONFIG SET maxmemory-policy allkeys-lfu");
    assert!(
        client.run_command("SAFE.AUDIT").get_field("unruled").get_items()[0]
            .get_field("idle")
            .matches_pattern("nil")
    );
}

#[test]
fn hash_with_field_ttls_is_not_persistent() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies("HSET tokens:1 t v\nHSET plain f v");
    // On a server without field TTLs, both hashes are persistent.
    let lacks_field_ttls = client.run_command("HEXPIRE tokens:1 600 FIELDS 1 t").is_error();
    assert_eq!(
        client.run_command("SAFE.AUDIT").get_field("persistent").as_integer(),
        1 + i64::from(lacks_field_ttls)
    );
}
