//! The module allows no read or write that the user's ACL denies for the equivalent built-in
//! command.

use safestr_testkit::*;

const RULES: &str = "app:no:* reject ttl 10m max 1h type any grace 0; app:* repair ttl 10m grace 0";

/// Each command, with the built-in command whose permission it requires.
const WRITE_COMMANDS: &[(&str, &str)] = &[
    ("SAFE.SET app:k v EX 9", "set"),
    ("SET app:k v IFNE x", "set"),
    ("SET app:k v IFDEQ 0000000000000000", "set"),
    ("SET app:no:k v", "set"),
    ("MSET app:no:k v", "mset"),
    ("GETSET app:no:k v", "getset"),
    ("EXPIRE app:no:k 99999", "expire"),
    ("PERSIST app:no:k", "persist"),
    ("safe.route.set app:k v", "set"),
    ("safe.route.string app:k v SETNX", "setnx"),
    ("safe.route.expire app:k 0 PEXPIRE", "pexpire"),
    ("EXPIRE app:k 9 NX", "expire"),
    ("DELEX app:k", "del"),
    ("MSETEX 1 app:k v EX 9", "mset"),
    ("INCREX app:n", "incrby"),
];
const KEY_READ_COMMANDS: &[(&str, &str)] = &[
    ("DIGEST app:k", "get"),
    ("STR.INSPECT app:k", "object"),
    ("EXPIRETIME app:k", "ttl"),
    ("PEXPIRETIME app:k", "ttl"),
];
const SCAN_COMMANDS: &[(&str, &str)] = &[("SAFE.SCAN 0", "scan")];
const ADMIN_COMMANDS: &[(&str, &str)] = &[
    ("SAFE.LOG", "slowlog"),
    ("SAFE.AUDIT", "slowlog"),
    ("SAFE.JOURNAL", "slowlog"),
    ("SAFE.UNDO *", "config"),
    ("SAFE.POLICY SET x audit", "config"),
    ("SAFE.POLICY DEL app:*", "config"),
    ("SAFE.POLICY LOAD \"x audit\"", "config"),
];

/// The keys `app:k` and `app:no:k` are written before the rules are loaded.
fn start_server_with_existing_keys() -> (Server, Client) {
    let (server, mut admin_client) = Server::start_with_rules("");
    admin_client
        .assert_replies(&format!("SET app:k old\nSET app:no:k old\nSAFE.POLICY LOAD \"{RULES}\""));
    (server, admin_client)
}

/// Asserts that `command` is denied when sent directly, in a transaction and from a script.
#[track_caller]
fn assert_command_denied(client: &mut Client, command: &str) {
    let args = split_args(command);
    let script = [split_args("EVAL \"return redis.pcall(unpack(ARGV))\" 0"), args.clone()].concat();
    let replies =
        client.run_pipeline(&[args.clone(), split_args("MULTI"), args, split_args("EXEC"), script]);
    assert!(replies[0].matches_pattern("-NOPERM…"), "{command}: {replies:?}");
    assert!(
        replies[2].matches_pattern("-NOPERM…") || replies[3].matches_pattern("[-NOPERM…]"),
        "{command}: {replies:?}"
    );
    assert!(
        replies[4].is_error() && !replies[4].matches_pattern("…TTLPOLICY…"),
        "{command}: {replies:?}"
    );
}

/// A new command fails this test until the lists above cover its permission check.
#[test]
fn command_lists_include_every_module_command() {
    let listed_commands =
        [WRITE_COMMANDS, KEY_READ_COMMANDS, SCAN_COMMANDS, ADMIN_COMMANDS].concat();
    let (_server, mut admin_client) = start_server_with_existing_keys();
    for name in admin_client.list_module_commands() {
        let has_name = |command: &str| command.to_lowercase().split(' ').next() == Some(&name);
        let accesses_no_data = name == "safe.probe" || name == "safe.route.ping";
        assert!(
            accesses_no_data || listed_commands.iter().any(|(command, _)| has_name(command)),
            "{name}"
        );
    }
}

#[test]
fn each_command_requires_the_permission_of_its_builtin_equivalent() {
    let (server, mut admin_client) = start_server_with_existing_keys();
    let initial_digest = admin_client.run_command("DEBUG DIGEST");
    for (command, builtin_name) in
        &[WRITE_COMMANDS, KEY_READ_COMMANDS, SCAN_COMMANDS, ADMIN_COMMANDS].concat()
    {
        // A native command has its own ACL permission.
        let name = command.split(' ').next().unwrap().to_lowercase();
        let is_native_command =
            ["delex", "digest", "msetex", "increx", "expiretime", "pexpiretime"].contains(&&*name)
                && !admin_client.is_backported(&name);
        let denied_name = if is_native_command { &name } else { *builtin_name };
        assert_command_denied(
            &mut server.connect_as_user("u", &format!("+@all -{denied_name} ~*")),
            command,
        );
    }
    let mut read_only_user = server.connect_as_user("u", "+@all -@write ~*");
    WRITE_COMMANDS
        .iter()
        .for_each(|(command, _)| assert_command_denied(&mut read_only_user, command));
    let mut non_admin_client = server.connect_as_user("u", "+@all -@admin ~*");
    ADMIN_COMMANDS
        .iter()
        .for_each(|(command, _)| assert_command_denied(&mut non_admin_client, command));
    let mut other_keys_user = server.connect_as_user("u", "+@all ~other:*");
    WRITE_COMMANDS
        .iter()
        .chain(KEY_READ_COMMANDS)
        .for_each(|(command, _)| assert_command_denied(&mut other_keys_user, command));

    assert_eq!(admin_client.wait_until_idle().run_command("DEBUG DIGEST"), initial_digest);
    assert_eq!(
        (admin_client.get_module_stat("rules"), admin_client.get_module_stat("flagged")),
        (2, 0)
    );
}

#[test]
fn key_patterns_apply_to_every_key() {
    let (server, _admin_client) = start_server_with_existing_keys();
    let mut client = server.connect_as_user("u", "+@all ~app:*");
    for command in [
        "MSETEX 3 app:a 1 app:b 2 other 3 EX 9",
        "MSET app:no:a 1 other 2",
        "safe.route.string app:a 1 other 2 MSET",
    ] {
        assert_command_denied(&mut client, command);
    }
    client.assert_replies("MSETEX 2 app:a other app:b other EX 9 => 1");
}

#[test]
fn write_only_user_cannot_read() {
    let (server, mut admin_client) = start_server_with_existing_keys();
    if get_server_version().redis_version < (7, 0) {
        return assert!(
            admin_client.run_command("ACL SETUSER u %W~*").is_error(),
            "Redis 6.2 has no write-only key patterns"
        );
    }
    let mut client = server.connect_as_user("u", "+@all %W~app:*");
    let mut read_commands = vec![
        "SAFE.SET app:k v GET KEEPTTL",
        "SAFE.SET app:k v IFEQ old KEEPTTL",
        "SET app:no:k v GET",
    ];
    read_commands.extend([
        "GETSET app:no:k v",
        "GETEX app:no:k PERSIST",
        "DIGEST app:k",
        "INCREX app:k",
    ]);
    if get_server_version().redis_version < (8, 4) {
        read_commands.extend(["SET app:k v IFNE old", "DELEX app:k IFEQ old"]);
    }
    read_commands.iter().for_each(|command| assert_command_denied(&mut client, command));
    client.assert_replies("SAFE.SET app:k v EX 9 => OK\nMULTI\nSET app:no:k v\nMSET app:no:k v\nEXEC => [OK, OK]\nDELEX app:k => 1");
}

#[test]
fn unauthenticated_command_changes_nothing() {
    let (server, mut admin_client) = start_server_with_existing_keys();
    let initial_digest =
        admin_client.assert_replies("CONFIG SET requirepass secret").run_command("DEBUG DIGEST");
    let mut client = server.connect();
    for (command, _) in [
        WRITE_COMMANDS,
        KEY_READ_COMMANDS,
        SCAN_COMMANDS,
        ADMIN_COMMANDS,
        &[("SET app:k v", ""), ("RENAME app:no:k app:k", "")],
    ]
    .concat()
    {
        client.assert_replies(&format!("{command} => -NOAUTH…"));
    }
    assert_eq!(admin_client.wait_until_idle().run_command("DEBUG DIGEST"), initial_digest);
    admin_client.assert_replies("SAFE.LOG => []");
}

#[test]
fn audit_and_repair_need_no_grant_and_other_features_need_the_documented_grant() {
    let (server, mut admin_client) = start_server_with_existing_keys();
    let base_acl_rules = "+@read +@write +@connection +@transaction +@scripting ~app:*";
    server.connect_as_user("u", base_acl_rules).assert_replies(
        r#"SET app:1 v => OK
        MSET app:2 v
        SETEX app:3 9 v
        PERSIST app:3 => 1
        EVAL "return redis.call('SET', 'app:4', 'v')" 0 => OK"#,
    );
    admin_client.wait_until_idle().assert_replies(
        "TTL app:1 => ~600\nTTL app:2 => ~600\nTTL app:3 => ~600\nTTL app:4 => ~600",
    );

    let acl_grant =
        if get_server_version().redis_version >= (7, 2) { "" } else { MODULE_ACL_GRANT };
    server.connect_as_user("u", &format!("{base_acl_rules} {acl_grant}")).assert_replies(
        r#"SET app:no:1 v => -TTLPOLICY…
        SETNX app:no:1 v => -TTLPOLICY…
        MULTI
        MSET app:no:1 v
        EXPIRE app:no:1 99999
        EXEC => [OK, 1]
        SAFE.SET app:5 v
        STR.INSPECT app:5
        EVAL "return redis.call('SET', 'app:5', 'w', 'IFNE', 'x')" 0 => OK
        DIGEST app:5
        DELEX app:5 IFEQ w => 1
        MSETEX 1 app:5 1
        INCREX app:5 => [2, 1]"#,
    );
}

#[test]
fn permission_change_applies_immediately() {
    let (server, mut admin_client) = start_server_with_existing_keys();
    let mut client = server.connect_as_user("u", "+@all ~*");
    let (allowed_step, denied_step) = ("SAFE.SET k v => OK", "SAFE.SET k v => -NOPERM…");
    client.assert_replies(allowed_step);
    admin_client.assert_replies("ACL SETUSER u -set");
    client.assert_replies(denied_step);
    admin_client.assert_replies("ACL SETUSER u +@string\nMULTI\nACL SETUSER u -@write");
    client.assert_replies(allowed_step);
    admin_client.assert_replies("EXEC");
    client.assert_replies(denied_step);
    admin_client.assert_replies("ACL SETUSER u +set +safe.set");
    client.assert_replies(allowed_step).assert_replies(
        "MULTI\nSAFE.SET k v\nACL SETUSER u -set\nSAFE.SET k v\nEXEC => [OK, OK, -NOPERM…]",
    );
}

#[test]
fn script_on_redis_6_2_needs_the_permission_of_every_possible_caller() {
    let (_server, mut admin_client) = start_server_with_existing_keys();
    let script = "EVAL \"return redis.pcall('SAFE.SET', 'k', 'v')\" 0";
    admin_client.assert_replies(&format!(
        "ACL SETUSER u on +@all -set -@scripting ~*\n{script} => OK\nACL SETUSER u +evalsha"
    ));
    let expected = if get_server_version().redis_version >= (7, 0) {
        "OK"
    } else {
        "-NOPERM Redis 6.2 does not tell who runs a script…"
    };
    admin_client.assert_replies(&format!("{script} => {expected}"));
}

#[test]
fn single_database_user_cannot_access_other_databases() {
    let (server, mut admin_client) = Server::start_with_rules("*:leak audit grace 0");
    if get_server_version().valkey_version < Some((9, 1)) {
        return assert!(
            admin_client.run_command("ACL SETUSER u db=0").is_error(),
            "database permissions need Valkey 9.1"
        );
    }
    admin_client
        .assert_replies("SELECT 1")
        .populate_keys(50, "SET secret%:leak v")
        .populate_keys(50, "SET secret:% v")
        .wait_until_idle();
    let mut client = server.connect_as_user("u", "+@all ~* db=0");
    client.assert_replies(
        r#"SAFE.SET k 1 EX 99 => OK
        SET k 2 IFNE x KEEPTTL => OK
        INCREX k => [3, 1]
        DIGEST k
        STR.INSPECT k
        EVAL "return redis.call('SAFE.SET', 'k', '4', 'KEEPTTL')" 0 => OK
        DELEX k IFNE x => 1
        SET mine v
        SAFE.LOG => []"#,
    );
    let report = client.run_command("SAFE.AUDIT");
    assert!(
        report.get_field("keys").matches_pattern("1") && !report.to_string().contains("secret"),
        "{report}"
    );
    assert!(admin_client.run_command("SAFE.LOG").to_string().contains("secret"));
}

#[test]
fn default_user_permissions_follow_acl_changes() {
    let acl_file = tempfile::NamedTempFile::new().unwrap();
    let builder = ServerBuilder::with_rules("")
        .with_config(&format!("aclfile {}", acl_file.path().display()));
    let (_server, mut client) = builder.start_and_connect();
    client.assert_replies(
        "SAFE.SET k v EX 9 => OK\nACL SETUSER default -set\nSAFE.SET k v EX 9 => -NOPERM…",
    );
    for (permissions, expected) in [("+@all", "OK"), ("+@all -set", "-NOPERM…")] {
        std::fs::write(&acl_file, format!("user default on nopass ~* {permissions}\n")).unwrap();
        client.assert_replies(&format!("ACL LOAD => OK\nSAFE.SET k v EX 9 => {expected}"));
    }
}
