//! `audit --baseline`.

use safestr_testkit::*;
use serde_json::{Value as Json, json};

use crate::harness::*;

/// Saves a report as if it were two days old.
fn save_baseline(url: &str, options: &[&str]) -> TextFile {
    let mut report = run_json_audit(url, options);
    report["time"] = json!(report["time"].as_i64().unwrap() - 2 * 86_400_000);
    TextFile::new(report.to_string())
}

fn list_shapes(report: &Json) -> Json {
    let shapes = report["baseline"]["shapes"].as_array().unwrap().iter();
    shapes
        .map(|shape| json!([shape["pattern"], shape["persistent-per-day"], shape["new"]]))
        .collect()
}

#[test]
fn baseline_reports_the_daily_growth_of_shapes_and_keys() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    let url = server.get_url();
    let baseline = save_baseline(&url, &[]);
    let check_growth = || {
        create_cli_command(&["audit", &url, "--baseline", baseline.path(), "--fail-on", "growth"])
            .run()
    };
    client.populate_keys(50, "SET sess:3% v EX 60");
    check_growth().assert_output(0, "…2d earlier: +0 keys without a TTL…", "");

    // `sess:next` changes the pattern of the sessions.
    client
        .populate_keys(400, "SET sess:4% v")
        .populate_keys(20, "SET new:% v")
        .assert_replies("SET sess:next v");
    // `MEMORY USAGE` extrapolates from the head of a list, so the elements are of similar size.
    client.populate_keys(60_000, "RPUSH jobs %");
    let report = run_json_audit(&url, &["--baseline", baseline.path()]);
    let expected = json!([
        ["jobs", 0, false],
        ["sess:[0-9]*", 200, false],
        ["new:*", 10, true],
        ["sess:next", 0, true]
    ]);
    assert_eq!(list_shapes(&report), expected);
    let largest_key = &report["baseline"]["largest"][0];
    assert!(
        largest_key["key"] == "jobs" && largest_key["bytes-per-day"].as_i64() > Some(50_000),
        "{largest_key}"
    );
    check_growth().assert_output(
        1,
        "…\nnew:* …+10 …unknown, new\n…--dry-run",
        "safestr: --fail-on growth: …+421 keys…",
    );
}

#[test]
fn shapes_that_a_baseline_omits_are_not_new() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let baseline = save_baseline(&server.get_url(), &["--top", "1"]);
    assert_eq!(
        list_shapes(&run_json_audit(&server.get_url(), &["--baseline", baseline.path()])),
        json!([])
    );
}

#[test]
fn unusable_baseline_is_an_error() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let url = server.get_url();
    for (baseline, cause) in [
        (TextFile::new("702 keys"), "it is not UTF-8 JSON"),
        (TextFile::new("{}"), "it is not the output of safestr audit --json"),
        (save_baseline(&url, &["--match", "sess:*"]), "the baseline has --match \"sess:*\""),
    ] {
        create_cli_command(&["audit", &url, "--baseline", baseline.path()])
            .run()
            .assert_error(cause);
    }
    create_cli_command(&["audit", &url, "--fail-on", "growth"]).run().assert_output(
        2,
        "",
        "…--baseline…",
    );
}

#[test]
fn baseline_of_another_server_gets_a_warning() {
    let [first_server, second_server] = [(); 2].map(|()| ServerBuilder::without_module().start());
    let baseline = TextFile::new(run_json_audit(&first_server.get_url(), &[]).to_string());
    let options = ["--baseline", baseline.path(), "--fail-on", "GROWTH"];
    run_json_audit(&first_server.get_url(), &options);
    let warning =
        format!("safestr: the baseline is a report on \"{}\", not on…", first_server.get_address());
    let audit =
        create_cli_command(&[&["audit", &second_server.get_url()], &options[..]].concat()).run();
    audit.assert_output(0, "…", &warning);
}
