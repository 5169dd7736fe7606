//! `redis+sentinel://` URLs.

use safestr_testkit::*;
use tempfile::TempDir;

use crate::harness::*;

fn start_sentinel(primary: &Server, config: &str) -> Server {
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1\n{config}", primary.port);
    ServerBuilder::from_program(get_server_path())
        .with_config(&monitor)
        .with_sentinel_mode()
        .start()
}

#[test]
fn every_command_follows_a_sentinel_failover() {
    let [mut first_server, second_server] = [(); 2].map(|()| ServerBuilder::with_rules("").start());
    second_server.replicate_from(&first_server);
    first_server.connect().populate_keys(50, "SET sess:% v");
    let mut stopped_sentinel = start_sentinel(&first_server, "");
    stopped_sentinel.kill();
    let sentinel = start_sentinel(&first_server, "");
    let mut client = sentinel.connect();
    wait_until("Sentinel lists the replica", || {
        client
            .run_command("SENTINEL REPLICAS main")
            .matches_pattern(r#"…"master-link-status", "ok"…"#)
    });
    let url = &format!(
        "redis+sentinel://{},{}/main",
        stopped_sentinel.get_address(),
        sentinel.get_address()
    );
    let (rules, journal) = (TextFile::new("sess:* repair ttl 1h sweep"), TempDir::new().unwrap());
    let journal = journal.path().to_str().unwrap();

    assert_eq!(get_key_counts(&run_json_audit(url, &[])), [50, 50]);
    let sweep =
        create_cli_command(&["sweep", rules.path(), url, "--yes", "--json", "--journal", journal])
            .run();
    sweep.assert_output(0, r#"…"changed": 50…"#, "…");
    let rules = TextFile::new("cache:* audit");
    create_cli_command(&["apply", rules.path(), url]).run().assert_output(0, "…on 2 nodes", "");
    create_cli_command(&["diff", rules.path(), url]).run().assert_output(0, "…same…same…", "");

    second_server.wait_until_synced_with(&first_server);
    client.assert_replies("SENTINEL FAILOVER main");
    wait_until("Sentinel has switched to the second server", || {
        client
            .run_command("SENTINEL REPLICAS main")
            .matches_pattern(&format!("…{}…", first_server.get_address()))
    });
    first_server.kill();
    let error = format!("…{}: Sentinel lists this replica…", first_server.get_address());
    create_cli_command(&["status", url]).run().assert_output(
        2,
        &format!("…{}  primary…", second_server.get_address()),
        &error,
    );
    let undo =
        create_cli_command(&["undo", url, "--match", "sess:*", "--yes", "--journal", journal])
            .run();
    undo.assert_output(2, "…", &error);
    assert_eq!(second_server.connect().count_persistent_keys(), 50);
}

#[test]
fn sentinel_password_is_optional_and_separate() {
    let (primary, mut client) = ServerBuilder::without_module().start_and_connect();
    client.assert_replies("SET key v\nCONFIG SET requirepass data-secret");
    for (password, env_password, expected_error) in [
        ("", "", None),
        ("data-secret", "", None),
        ("own-secret", "own-secret", None),
        ("own-secret", "", Some("SAFESTR_SENTINEL_AUTH")),
    ] {
        let sentinel = start_sentinel(&primary, "sentinel auth-pass main data-secret");
        if !password.is_empty() {
            sentinel
                .connect()
                .assert_replies(&format!("ACL SETUSER default resetpass >{password}"));
        }
        let url = format!("redis+sentinel://:data-secret@{}/main", sentinel.get_address());
        let audit = create_cli_command(&["audit", &url, "--json"])
            .with_env("SAFESTR_SENTINEL_AUTH", env_password)
            .run();
        match expected_error {
            Some(cause) => assert!(!audit.assert_error(cause).stderr.contains("secret")),
            None => assert_eq!(get_key_counts(&audit.parse_json()), [1, 1]),
        }
    }
}

#[test]
fn invalid_sentinel_url_error_reports_the_cause() {
    let primary = ServerBuilder::without_module().start();
    let sentinel = start_sentinel(&primary, "");
    for (url, cause) in [
        (format!("{}/other", sentinel.get_address()), "monitors no primary with the name"),
        (format!("{}/main", primary.get_address()), "is not a Sentinel"),
        (sentinel.get_address(), "not a Sentinel URL"),
    ] {
        create_cli_command(&["status", &format!("redis+sentinel://{url}")])
            .run()
            .assert_error(cause);
    }
}
