//! The output of `COMMAND`, which redis-cli hints and cluster clients use.

use safestr_testkit::*;

#[test]
fn command_getkeys_returns_the_keys() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        r#"COMMAND GETKEYS SAFE.SET k v IFEQ x => ["k"]
        COMMAND GETKEYS SET k v IFNE x => ["k"]
        COMMAND GETKEYS DELEX k IFEQ x => ["k"]
        COMMAND GETKEYS DIGEST k => ["k"]
        COMMAND GETKEYS INCREX k BYINT 2 => ["k"]
        COMMAND GETKEYS STR.INSPECT k => ["k"]
        COMMAND GETKEYS MSETEX 2 a 1 b 2 EX 5 => ["a", "b"]
        COMMAND GETKEYS MSETEX 9 a 1 => -ERR…
        COMMAND GETKEYS safe.route.string a 1 b 2 MSET => ["a"…
        COMMAND GETKEYS safe.route.expire k 5 EXPIRE => ["k"]"#,
    );
}

#[test]
fn command_info_has_arity_flags_and_categories() {
    let (_server, mut client) = Server::start_with_rules("");
    for (name, expected_arity, expected_flags, expected_categories) in [
        ("safe.set", -3, "write denyoom", "@write @string @slow"),
        ("delex", -2, "write fast", "@write @string @fast"),
        ("digest", 2, "readonly fast", "@read @string @fast"),
        ("msetex", -4, "write denyoom movablekeys", "@write @string @slow"),
        ("increx", -2, "write denyoom fast", "@write @string @fast"),
        ("str.inspect", 2, "readonly", "@keyspace @read @slow"),
        ("safe.scan", -2, "readonly", "@keyspace @read @slow"),
        ("safe.audit", -1, "admin noscript", "@admin @slow @dangerous"),
    ] {
        let info = client.run_command(&format!("COMMAND INFO {name}")).get_items()[0].get_items();
        let format_list = |index: usize| {
            let names = info[index].get_items().into_iter().map(|name| name.to_text());
            names.filter(|name| name != "module").collect::<Vec<_>>().join(" ")
        };
        assert_eq!(format_list(2), expected_flags, "{name}");
        assert_eq!(
            info[1].as_integer(),
            if get_server_version().redis_version >= (7, 0) { expected_arity } else { -1 },
            "{name}"
        );
        assert_eq!(
            format_list(6),
            if get_server_version().redis_version >= (7, 2) { expected_categories } else { "" },
            "{name}"
        );
    }
}

#[test]
fn every_module_command_is_namespaced_and_documented() {
    let (_server, mut client) = Server::start_with_rules("");
    for name in client.list_module_commands() {
        assert!(
            name.starts_with("safe.") || name.starts_with("str.") || client.is_backported(&name),
            "{name}"
        );
        if get_server_version().redis_version >= (7, 0) {
            let docs = client.run_command(&format!("COMMAND DOCS {name}")).get_field(&name);
            assert!(docs.get_field("summary").to_text().ends_with('.'));
            let details_field = if name == "safe.policy" { "subcommands" } else { "arguments" };
            assert!(name == "safe.probe" || !docs.get_field(details_field).get_items().is_empty());
        }
    }
}
