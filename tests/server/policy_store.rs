//! Saving rules: `policy-file`, `SAFE.POLICY SAVE` and `RELOAD`, and `policy_saved`.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;

use safestr_testkit::*;
use tempfile::TempDir;

fn create_file(contents: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("file");
    fs::write(&path, contents).unwrap();
    (directory, path)
}

fn get_rule_count_and_saved_flag(client: &mut Client) -> (i64, i64) {
    (client.get_module_stat("rules"), client.get_module_stat("policy_saved"))
}

#[test]
fn policy_file_is_read_at_start_saved_and_reloaded() {
    let (directory, target_path) = create_file("\u{feff}# Sessions\r\n\r\na:* REPAIR ttl 1h\r\n");
    fs::set_permissions(&target_path, fs::Permissions::from_mode(0o640)).unwrap();
    let path = directory.path().join("link");
    symlink(&target_path, &path).unwrap();
    let (mut server, mut client) =
        Server::start_with_rules(&format!("journal-size=0 Policy-File={}", path.display()));
    assert_eq!(get_rule_count_and_saved_flag(&mut client), (1, 1));
    assert_eq!(
        get_rule_count_and_saved_flag(client.assert_replies(r#"SAFE.POLICY SET "b\xff*" audit"#)),
        (2, 0)
    );
    assert_eq!(
        get_rule_count_and_saved_flag(
            client.assert_replies("SAFE.POLICY SAVE => OK\nCONFIG REWRITE")
        ),
        (2, 1)
    );
    assert_eq!(fs::read_to_string(&target_path).unwrap(), "a:* repair ttl 1h\nb\\xff* audit\n");
    assert_eq!(fs::metadata(&target_path).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(path.is_symlink() && fs::read_dir(directory.path()).unwrap().count() == 2);

    let mut client = server.restart();
    assert_eq!(get_rule_count_and_saved_flag(&mut client), (2, 1));
    fs::write(&path, "c:* audit\nd:* repair").unwrap();
    assert_eq!(
        get_rule_count_and_saved_flag(
            client.assert_replies("SAFE.POLICY RELOAD => -ERR …link:2: rule 2 'd:*'…")
        ),
        (2, 0)
    );
    fs::write(&path, "c:* audit").unwrap();
    assert_eq!(
        get_rule_count_and_saved_flag(client.assert_replies("SAFE.POLICY RELOAD => OK")),
        (1, 1)
    );
    fs::remove_file(&target_path).unwrap();
    assert_eq!(
        get_rule_count_and_saved_flag(
            client.assert_replies("SAFE.POLICY RELOAD => -ERR cannot read…")
        ),
        (1, 0)
    );
}

#[test]
fn read_only_policy_file_is_not_replaced() {
    let (_directory, path) = create_file("a:* audit # stays");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o444)).unwrap();
    let (_server, mut client) =
        Server::start_with_rules(&format!("policy-file={}", path.display()));
    assert_eq!(
        get_rule_count_and_saved_flag(
            client.assert_replies("SAFE.POLICY SAVE => -ERR cannot write…read-only")
        ),
        (1, 1)
    );
    assert_eq!(fs::read_to_string(path).unwrap(), "a:* audit # stays");
}

#[test]
fn invalid_policy_file_or_second_rule_source_fails_the_start() {
    let ((directory, valid_path), (_other_directory, invalid_path)) =
        (create_file("a:* audit"), create_file(b"caf\xe9* audit"));
    let create_builder = |path: &PathBuf, rules| {
        ServerBuilder::with_rules(&format!("policy-file={} {rules}", path.display()))
    };
    let mut cases = vec![
        (create_builder(&valid_path, "b:* audit"), "may not also be given"),
        (create_builder(&invalid_path, ""), "file:1: this is not UTF-8"),
        (create_builder(&directory.path().into(), ""), "not a regular file"),
        (create_builder(&directory.path().join("missing"), ""), "cannot read the policy-file"),
        (ServerBuilder::with_rules("\"policy-file=a b\""), "without whitespace"),
    ];
    if get_server_version().redis_version >= (7, 0) {
        cases.push((
            create_builder(&valid_path, "").with_config("safestr.policy \"b:* audit\""),
            "may not also be given",
        ));
        let (_server, mut client) =
            create_builder(&valid_path, "").with_config("safestr.policy \"\"").start_and_connect();
        assert_eq!(
            get_rule_count_and_saved_flag(
                client
                    .assert_replies("CONFIG SET safestr.policy \"\" => -ERR …policy-file is set…")
            ),
            (1, 1)
        );
    }
    for (builder, expected) in cases {
        let log = builder.try_start().err().unwrap();
        assert!(log.contains(expected), "{log}");
    }
}

#[test]
fn save_and_reload_need_a_policy_file_and_the_config_permission() {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        "SAFE.POLICY SAVE => -ERR no policy-file…\nSAFE.POLICY RELOAD => -ERR no policy-file…",
    );
    server.connect_as_user("app", "+@all -config ~*").assert_replies(
        "SAFE.POLICY SAVE => -NOPERM…\nSAFE.POLICY SAVE CONFIG => -NOPERM…\nSAFE.POLICY RELOAD => -NOPERM…",
    );
}

#[test]
fn config_is_rewritten_only_if_the_server_can_start_from_it() {
    let (safestr_path, other_path) = (
        get_module_path(ModuleBuild::Release).to_str().unwrap(),
        build_c_library("tests/server/other_module.c"),
    );
    let other_path = other_path.to_str().unwrap();
    let (_safestr_directory, safestr_include) = create_file(format!("loadmodule {safestr_path}"));
    let (_other_directory, other_include) = create_file(format!("LoadModule \"{other_path}\""));
    let format_include = |path: &PathBuf| format!("include {}", path.display());
    for (builder, command, can_save) in [
        (ServerBuilder::with_rules(""), format!("MODULE LOAD {other_path} it's"), false),
        (ServerBuilder::with_rules(""), "PING".into(), true),
        (ServerBuilder::with_rules(""), format!("MODULE LOAD {other_path}"), true),
        (ServerBuilder::without_module(), format!("MODULE LOAD {safestr_path}"), true),
        (
            ServerBuilder::without_module().with_arguments(&["--loadmodule", safestr_path]),
            "PING".into(),
            false,
        ),
        (
            ServerBuilder::with_rules("").with_arguments(&["--loadmodule", other_path]),
            "PING".into(),
            false,
        ),
        (
            ServerBuilder::without_module().with_config(&format_include(&safestr_include)),
            "PING".into(),
            false,
        ),
        (
            ServerBuilder::with_rules("").with_config(&format_include(&other_include)),
            "PING".into(),
            false,
        ),
    ] {
        let can_save = can_save && get_server_version().redis_version >= (7, 0);
        let (mut server, mut client) = builder.start_and_connect();
        assert_eq!(
            get_rule_count_and_saved_flag(
                client.assert_replies(&command).assert_replies(r"SAFE.POLICY SET a\x20* audit")
            ),
            (1, 0)
        );
        let expected = if can_save { "OK" } else { "-ERR cannot save…policy-file=…" };
        client.assert_replies(&format!("SAFE.POLICY SAVE CONFIG => {expected}"));
        assert_eq!(get_rule_count_and_saved_flag(&mut client), (1, can_save.into()));
        let rule_count = server.restart().get_info_field("safestr", "safestr_rules");
        assert_eq!(rule_count.is_some_and(|count| count == "1"), can_save, "{command}");
    }
}

#[test]
fn policy_saved_reflects_the_source_that_a_restart_would_use() {
    let (mut server, mut client) = Server::start_with_rules("a:* audit");
    assert_eq!(get_rule_count_and_saved_flag(&mut client), (1, 1));
    assert_eq!(
        get_rule_count_and_saved_flag(client.assert_replies("SAFE.POLICY SET b:* audit")),
        (2, 0)
    );
    let config = fs::read_to_string(server.get_file_path("redis.conf")).unwrap();
    fs::write(
        server.get_file_path("redis.conf"),
        config.replace("a:* audit", "b:* audit a:* audit"),
    )
    .unwrap();
    assert_eq!(get_rule_count_and_saved_flag(&mut client), (2, 1));
    assert_eq!(get_rule_count_and_saved_flag(&mut server.restart()), (2, 1));

    if get_server_version().redis_version >= (7, 0) {
        let (_directory, path) = create_file("safestr.policy \"late:* audit\"");
        for builder in [
            ServerBuilder::with_rules("")
                .with_config(&format!("safestr.policy \"\"\ninclude {}", path.display())),
            ServerBuilder::with_rules("").with_arguments(&["--safestr.policy", "late:* audit"]),
        ] {
            let (_server, mut client) = builder.start_and_connect();
            assert_eq!(get_rule_count_and_saved_flag(&mut client), (1, 1));
            client.assert_replies(
                "SAFE.POLICY SET b:* audit\nSAFE.POLICY SAVE CONFIG => -ERR …overrides…",
            );
            assert_eq!(get_rule_count_and_saved_flag(&mut client), (2, 0));
        }
    }
}

#[test]
fn policy_saved_is_0_if_a_restart_would_fail_or_use_the_command_line() {
    let (_directory, path) = create_file("a:* audit");
    let (server, mut client) = Server::start_with_rules(&format!("policy-file={}", path.display()));
    let config = fs::read_to_string(server.get_file_path("redis.conf")).unwrap();
    let load_line = config.lines().find(|line| line.starts_with("loadmodule")).unwrap();
    for line in [load_line, "safestr.policy \"a:* audit\""] {
        fs::write(server.get_file_path("redis.conf"), format!("{config}{line}\n")).unwrap();
        assert_eq!(get_rule_count_and_saved_flag(&mut client), (1, 0), "{line}");
    }
    if get_server_version().redis_version >= (7, 0) {
        let builder = ServerBuilder::with_rules("").with_config("safestr.policy \"a:* audit\"");
        let (_server, mut client) =
            builder.with_arguments(&["--safestr.policy", "a:* audit"]).start_and_connect();
        client.assert_replies("SAFE.POLICY DEL a:*\nSAFE.POLICY SAVE CONFIG => -ERR …overrides…");
    }
}

#[test]
fn rules_that_would_fail_to_reload_are_not_saved() {
    let (_directory, path) = create_file("");
    let (_server, mut client) =
        Server::start_with_rules(&format!("policy-file={}", path.display()));
    client.assert_replies(&format!("SAFE.POLICY SET \"{}*\" audit", r"\xff".repeat(400)));
    client.assert_replies("SAFE.POLICY SAVE => -ERR …at most 1024 bytes");
    assert_eq!(fs::read(path).unwrap(), b"");
}
