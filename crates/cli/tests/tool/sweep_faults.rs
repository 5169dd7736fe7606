//! A sweep that ends early has recorded every change, and a second run finishes it.

use safestr_testkit::*;

use crate::sweeper::*;

const KEY_COUNT: i64 = 600;

/// Asserts that the sweep stopped early, finishes it, and undoes both runs.
#[track_caller]
fn finish_and_undo_sweep(sweeper: &Sweeper, server: &Server, key_count: i64) {
    let (mut client, url) = (server.connect(), server.get_url());
    let remaining_key_count = client.count_persistent_keys();
    assert!((1..key_count).contains(&remaining_key_count), "{remaining_key_count}");
    assert_eq!(sweeper.sweep_keys(&url, ""), remaining_key_count);
    assert_eq!(
        (sweeper.undo_keys(&url, ""), client.count_persistent_keys()),
        (key_count, key_count)
    );
}

#[test]
fn sigkill_loses_no_record() {
    let ((server, _), sweeper) = (start_leaking_server(KEY_COUNT as usize), Sweeper::new(RULES));
    let process = sweeper.start_suspended_sweep(&server);
    let undo = sweeper.run_undo(&server.get_url(), "--dry-run");
    undo.assert_output(2, "Would restore…", "…a sweep is still writing the journal…");
    drop(process);
    // The kill could also have occurred in the middle of a write.
    let path = &sweeper.list_journal_files()[0];
    let bytes = std::fs::read(path).unwrap();
    std::fs::write(path, [&bytes[..], &bytes[18..60]].concat()).unwrap();
    finish_and_undo_sweep(&sweeper, &server, KEY_COUNT);
}

#[test]
fn sigint_reports_the_applied_changes() {
    let ((server, mut client), sweeper) =
        (start_leaking_server(KEY_COUNT as usize), Sweeper::new(RULES));
    let process = sweeper.start_suspended_sweep(&server);
    process.send_signal("INT");
    let output = process.resume_until_exit();
    let summary = format!("…Changed {} keys.…", KEY_COUNT - client.count_persistent_keys());
    output.assert_output(130, &summary, "safestr: interrupted\n…the sweep is incomplete…");
    finish_and_undo_sweep(&sweeper, &server, KEY_COUNT);
}

#[test]
fn a_lost_connection_loses_no_record() {
    let ((server, mut client), sweeper) =
        (start_leaking_server(KEY_COUNT as usize), Sweeper::new(RULES));
    let process = sweeper.start_suspended_sweep(&server);
    client.assert_replies("CLIENT KILL TYPE normal");
    process.resume_until_exit().assert_output(
        2,
        "…",
        "…the connection was lost…the sweep is incomplete…",
    );
    finish_and_undo_sweep(&sweeper, &server, KEY_COUNT);
}

#[test]
fn a_failover_loses_no_record() {
    let ((server, mut client), sweeper) =
        (start_leaking_server(KEY_COUNT as usize), Sweeper::new(RULES));
    let replica = ServerBuilder::without_module().start();
    replica.replicate_from(&server);
    let process = sweeper.start_suspended_sweep(&server);
    replica.wait_until_synced_with(&server);
    replica.connect().assert_replies("REPLICAOF NO ONE");
    client.assert_replies(&format!("REPLICAOF 127.0.0.1 {}", replica.port));
    process.resume_until_exit().assert_output(2, "…", "…a failover…the sweep is incomplete…");
    server.wait_until_synced_with(&replica);
    finish_and_undo_sweep(&sweeper, &replica, KEY_COUNT);
}

/// A limit on the size of files makes a write fail as on a full disk, after a part of its bytes.
#[test]
fn a_full_disk_stops_the_sweep_before_the_next_change() {
    let journal_limit = r#"trap '' XFSZ; ulimit -f 25; exec "$0" "$@""#;
    let backup_limit = r#"trap '' XFSZ; ulimit -f 100; exec "$0" "$@""#;
    for (script, options, file_name) in
        [(journal_limit, "", "the journal"), (backup_limit, "--backup $DIR/backup", "…/backup")]
    {
        let ((server, _), mut sweeper) = (start_leaking_server(3_000), Sweeper::new(RULES));
        sweeper.wrapper = vec!["bash", "-c", script];
        let output = sweeper.run_sweep(&server.get_url(), &format!("--yes {options}"));
        output.assert_output(
            2,
            "…",
            &format!("…cannot write {file_name}…the sweep is incomplete…"),
        );
        sweeper.wrapper.clear();
        let changed_key_count = 3_000 - server.connect().count_persistent_keys();
        assert_eq!(
            sweeper.undo_keys(&server.get_url(), &format!("--dry-run {options}")),
            changed_key_count
        );
        finish_and_undo_sweep(&sweeper, &server, 3_000);
    }
}

#[test]
fn an_unusable_journal_directory_changes_nothing() {
    let ((server, mut client), sweeper) = (start_leaking_server(5), Sweeper::new(RULES));
    let output = sweeper.run_sweep(&server.get_url(), "--yes --json --journal $DIR/ttl.rules");
    output.assert_error("cannot write the journal");
    assert_eq!(client.count_persistent_keys(), 5);
}

#[test]
fn two_runs_share_a_journal_directory() {
    let ((server, mut client), sweeper) = (start_leaking_server(3_000), Sweeper::new(RULES));
    let processes = [(); 2]
        .map(|()| sweeper.create_sweep(&server.get_url(), "--yes --json --rate 10000").start());
    let counts =
        processes.map(|process| process.wait_for_exit().parse_json()["changed"].as_i64().unwrap());
    assert_eq!(counts[0] + counts[1], 3_000);
    assert_eq!(
        (sweeper.undo_keys(&server.get_url(), ""), client.count_persistent_keys()),
        (3_000, 3_000)
    );
}
