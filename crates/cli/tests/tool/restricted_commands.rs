//! `audit` where commands are denied or renamed, as on managed services.

use safestr_testkit::*;

use crate::harness::*;

fn create_user_url(server: &Server, acl_rules: &str) -> String {
    server.connect_as_user("reader", acl_rules);
    format!("redis://reader:secret@{}", server.get_address())
}

#[test]
fn read_only_user_gets_the_full_report() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 15\nSET elsewhere v");
    let report = run_json_audit(&create_user_url(&server, "~* +@read +@connection +select"), &[]);
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT + 1, SAMPLE_PERSISTENT_COUNT + 1]);
    assert_eq!(get_notes(&report), "[]");
}

#[test]
fn notes_list_the_data_that_renamed_commands_omit() {
    let rename_directives =
        ["MEMORY", "OBJECT", "CONFIG", "CLUSTER"].map(|name| format!("rename-command {name} \"\""));
    let (server, _client) = start_with_sample_keys(
        ServerBuilder::without_module().with_config(&rename_directives.join("\n")),
    );
    let report = run_json_audit(&server.get_url(), &[]);
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]);
    assert!(find_unruled_shape(&report, "sess:*")["idle"].is_null());
    let size_note = if get_server_version().redis_version >= (7, 2) {
        "guessed from lengths"
    } else {
        "leave out the values"
    };
    assert!(
        matches_pattern(
            &get_notes(&report),
            &format!("…MEMORY USAGE…{size_note}…OBJECT IDLETIME…")
        ),
        "{report}"
    );
    create_cli_command(&["audit", &server.get_url()]).run().assert_output(
        0,
        "Note: MEMORY USAGE…702 keys…",
        "",
    );
}

#[test]
fn audit_of_database_0_requires_only_scan_type_and_pttl() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 3\nSET sess:3 v");
    let report = run_json_audit(&create_user_url(&server, "~* +scan +type +pttl"), &[]);
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]);
    assert!(get_notes(&report).contains("only database 0"));
    assert!(find_unruled_shape(&report, "sess:*")["rule"].as_str().unwrap().contains("db 0"));
    create_cli_command(&["audit", &create_user_url(&server, "~* +@all -scan")])
        .run()
        .assert_error("refused SCAN: NOPERM");
}

#[test]
fn user_with_a_key_pattern_needs_the_match_option() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let url = create_user_url(&server, "~sess:* +@read +@connection");
    create_cli_command(&["audit", &url]).run().assert_error("--match");
    let report = run_json_audit(&url, &["--match", "sess:*"]);
    assert_eq!(get_key_counts(&report), [500, 300]);
    assert!(find_unruled_shape(&report, "sess:*")["bytes"].as_u64() > Some(300 * 40));
    assert!(!get_notes(&report).contains("not available"), "{report}");
}
