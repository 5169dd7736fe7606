//! The undo journal on disk, and the state that it preserves across a restart.

use std::fs;

use safestr_testkit::*;

const DURABLE_CONFIG: &str = "appendonly yes\nappendfsync always";

/// Sweeps `key_count` new keys, and deletes the rule. The dry run flushes the journal.
fn sweep_new_keys(client: &mut Client, prefix: &str, key_count: usize) {
    client.populate_keys(key_count, &format!("SET {prefix}:% secret-value"));
    client
        .assert_replies(&format!("SAFE.POLICY SET {prefix}:* repair ttl 1h sweep"))
        .wait_until_idle();
    client
        .assert_replies(&format!("SAFE.POLICY DEL {prefix}:*"))
        .run_command("SAFE.UNDO none DRYRUN");
}

fn run_undo(client: &mut Client, pattern: &str) -> i64 {
    client.run_command(&format!("SAFE.UNDO {pattern}")).get_field("restored").as_integer()
}

fn is_undo_complete(client: &mut Client) -> bool {
    client.run_command("SAFE.UNDO * DRYRUN").get_field("complete").matches_pattern("1")
}

#[test]
fn crash_makes_undo_incomplete_only_while_records_are_unsynced() {
    let (mut server, mut client) = ServerBuilder::with_rules("")
        .with_config(DURABLE_CONFIG)
        .with_env("LD_PRELOAD", build_c_library("tests/server/slow_disk.c").to_str().unwrap())
        .with_env("SLOW_DISK_MS", "3600000")
        .with_env("SLOW_DISK_TRIGGER", "stall-disk")
        .start_and_connect();
    let has_marker = |server: &Server| {
        fs::read_dir(server.get_journal_directory())
            .unwrap()
            .any(|entry| entry.unwrap().file_name().to_string_lossy().starts_with("unsynced-"))
    };
    sweep_new_keys(&mut client, "a", 10);
    wait_until("the records are synced", || !has_marker(&server));
    let mut client = server.restart();
    assert!(is_undo_complete(&mut client));

    // The stalled disk keeps the record unsynced until the crash.
    client.assert_replies("CONFIG SET appendfsync no\nSAFE.POLICY SET b:* repair ttl 1h grace 0");
    fs::write(server.get_file_path("stall-disk"), "").unwrap();
    client.assert_replies("SET b:1 v");
    wait_until("a record is unsynced", || has_marker(&server));
    server.kill();
    fs::remove_file(server.get_file_path("stall-disk")).unwrap();
    for _ in 0..2 {
        assert!(!is_undo_complete(&mut server.restart()));
    }
}

#[test]
fn undo_works_after_a_crash_with_truncated_and_corrupt_files() {
    let (mut server, mut client) =
        ServerBuilder::with_rules("").with_config(DURABLE_CONFIG).start_and_connect();
    sweep_new_keys(&mut client, "secret", 300);
    sweep_new_keys(&mut client, "torn", 1);
    server.kill();
    let journal_bytes: Vec<_> =
        server.list_journal_files().into_iter().flat_map(|path| fs::read(path).unwrap()).collect();
    assert!(!journal_bytes.windows(6).any(|window| window == b"secret"));
    let path = server.list_journal_files().into_iter().max().unwrap();
    let bytes = fs::read(&path).unwrap();
    fs::write(path, &bytes[..bytes.len() - 3]).unwrap();
    for name in ["sweep-1", "repair-1", "in-grace"] {
        fs::write(
            server.get_journal_directory().join(name),
            b"safestr journal 1\nSSJB\xff garbage".repeat(99),
        )
        .unwrap();
    }
    let mut client = server.restart();
    sweep_new_keys(&mut client, "later", 20);
    assert!(!is_undo_complete(&mut client));
    assert_eq!((run_undo(&mut client, "*"), client.get_module_stat("unjournaled")), (320, 0));
}

#[test]
fn unwritable_journal_does_not_stop_sweeps() {
    let (server, mut client) = Server::start_with_rules("");
    // Permissions do not restrict root, so a regular file occupies the directory's path.
    fs::write(server.get_journal_directory(), "garbage").unwrap();
    sweep_new_keys(&mut client, "a", 50);
    sweep_new_keys(&mut client, "b", 50);
    assert_eq!((client.count_persistent_keys(), client.get_module_stat("unjournaled")), (0, 100));
    assert_eq!(server.read_log().matches("cannot be written").count(), 1);

    assert_eq!(client.run_command("SAFE.UNDO *").format_fields("restored complete"), "0 0");

    fs::remove_file(server.get_journal_directory()).unwrap();
    sweep_new_keys(&mut client, "c", 50);
    assert!(!is_undo_complete(&mut client));
    assert_eq!(run_undo(&mut client, "*"), 50);
}

/// A file size limit simulates a full disk: it causes partial writes.
#[test]
fn full_disk_loses_only_the_records_that_did_not_fit() {
    let (server, mut client) = Server::start_with_rules("");
    sweep_new_keys(&mut client, "a", 100);
    let mut prlimit = std::process::Command::new("prlimit");
    prlimit.args(["--fsize=30000", "--pid", &client.get_info_number("process_id").to_string()]);
    assert!(prlimit.status().unwrap().success());
    sweep_new_keys(&mut client, "b", 20_000);
    let lost_record_count = client.get_module_stat("unjournaled");
    assert!(
        lost_record_count > 0
            && server.read_log().contains("cannot be written")
            && !is_undo_complete(&mut client)
    );
    assert_eq!(
        (run_undo(&mut client, "a:*"), run_undo(&mut client, "b:*")),
        (100, 20_000 - lost_record_count)
    );
}

#[test]
fn stalled_disk_blocks_no_client_and_delays_a_sweep_only_briefly() {
    let shim_path = build_c_library("tests/server/slow_disk.c");
    let builder = ServerBuilder::with_rules("")
        .with_env("LD_PRELOAD", shim_path.to_str().unwrap())
        .with_env("SLOW_DISK_MS", "3600000");
    let (_server, mut client) = builder.start_and_connect();
    client
        .assert_replies("DEBUG POPULATE 150000 k\nSAFE.POLICY SET k:* repair ttl 1h grace 0 sweep")
        .populate_keys(100, "INCR k:n%");
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
}

#[test]
fn journal_can_be_resized_and_disabled() {
    let get_journal_size = |server: &Server| {
        server.list_journal_files().iter().map(|path| path.metadata().unwrap().len()).sum::<u64>()
    };
    let (server, mut client) = Server::start_with_rules("journal-size=0");
    sweep_new_keys(&mut client, "a", 50);
    assert!(!server.get_journal_directory().exists() && client.get_module_stat("unjournaled") == 0);
    assert!(!is_undo_complete(&mut client));

    let (server, mut client) = Server::start_with_rules("JOURNAL-SIZE=256KB");
    sweep_new_keys(&mut client, "a", 30_000);
    assert!(
        (200 << 10..=256 << 10).contains(&get_journal_size(&server))
            && !is_undo_complete(&mut client)
    );
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies("CONFIG SET safestr.journal-size 1 => -ERR …64kb…\nCONFIG SET safestr.journal-size 64kb");
        client.assert_replies("CONFIG GET safestr.journal-size => …\"65536\"]\nSAFE.UNDO none");
        assert!(get_journal_size(&server) <= 64 << 10);
    }
    assert!(run_undo(&mut client, "*") > 2_000);
}

#[test]
fn servers_in_one_directory_have_separate_journals() {
    let (first_server, mut client) = Server::start_with_rules("");
    let (mut second_server, _) = Server::start_with_rules("");
    let directory_config = format!("dir {}\n", first_server.get_file_path("").display());
    let mut second_client = second_server.restart_with_config(|config| config + &directory_config);
    sweep_new_keys(&mut client, "a", 10);
    second_client.assert_replies("SAFE.UNDO * => …\"since\", nil…");
    sweep_new_keys(&mut second_client, "a", 20);
    assert_eq!((run_undo(&mut client, "*"), run_undo(&mut second_client, "*")), (10, 20));
    assert!(
        first_server.get_file_path(&format!("safestr-journal-{}", second_server.port)).is_dir()
    );
}

#[test]
fn clean_restart_keeps_the_keys_in_grace() {
    for (persistence_config, uses_sigterm) in [(DURABLE_CONFIG, false), ("save 3600 1", true)] {
        let (mut server, mut client) = ServerBuilder::with_rules("x audit")
            .with_config(persistence_config)
            .start_and_connect();
        client.assert_replies(
            "SET k:old v\nSET k:stripped v EX 99\nSAFE.POLICY SET k:* repair ttl 10m grace 1h",
        );
        client
            .populate_keys(500, "SET k:secret% v")
            .assert_replies("SELECT 2\nINCR k:old\nSELECT 0\nPERSIST k:stripped");
        if uses_sigterm {
            server.terminate();
        } else {
            assert!(client.try_run_args(&["SHUTDOWN"]).is_err());
            wait_until("the server has shut down", || server.read_log().contains("ready to exit"));
        }
        let in_grace_bytes = fs::read(server.get_journal_directory().join("in-grace")).unwrap();
        assert!(!in_grace_bytes.windows(6).any(|window| window == b"secret"));

        let mut client = server
            .restart_with_config(|config| config.replace("x audit", "k:* repair ttl 10m grace 0"));
        assert_eq!(
            client.wait_until_idle().assert_replies("TTL k:old => -1").count_persistent_keys(),
            1
        );
        client.assert_replies("SELECT 2\nTTL k:old => ~600");
        assert!(!server.get_journal_directory().join("in-grace").exists());
    }
}

#[test]
fn keys_in_grace_are_dropped_if_other_data_is_loaded() {
    for (shutdown_command, restores_backup) in [("SHUTDOWN NOSAVE", false), ("SHUTDOWN SAVE", true)]
    {
        let (mut server, mut client) = Server::start_with_rules("");
        client.assert_replies(
            "SET k:1 old\nSAVE\nSAFE.POLICY SET k:* repair ttl 10m grace 1h\nSET k:1 new",
        );
        let backup = fs::read(server.get_file_path("dump.rdb")).unwrap();
        if restores_backup {
            client.assert_replies("SET later v");
        }
        assert!(client.try_run_args(&split_args(shutdown_command)).is_err());
        wait_until("the server has shut down", || server.read_log().contains("ready to exit"));
        fs::write(server.get_file_path("dump.rdb"), backup).unwrap();
        let mut client = server
            .restart_with_config(|config| config.replace(".so", ".so k:* repair ttl 10m grace 0"));
        client.wait_until_idle().assert_replies("GET k:1 => \"old\"\nTTL k:1 => -1");
    }
}

#[test]
fn in_grace_file_of_release_0_2_0_loads() {
    let (mut server, mut client) = Server::start_with_rules("");
    client.assert_replies("SET k:waiting v\nSET k:old v\nSAVE");
    fs::create_dir_all(server.get_journal_directory()).unwrap();
    fs::write(
        server.get_journal_directory().join("in-grace"),
        include_bytes!("../stored/in-grace-1"),
    )
    .unwrap();
    let mut client = server
        .restart_with_config(|config| config.replace(".so", ".so k:* repair ttl 10m grace 0"));
    client.wait_until_idle().assert_replies("TTL k:waiting => ~600\nTTL k:old => -1");
}

#[test]
fn undo_is_incomplete_if_the_journal_was_deleted() {
    let (mut server, mut client) = Server::start_with_rules("");
    sweep_new_keys(&mut client, "a", 10);
    assert!(is_undo_complete(client.assert_replies("SAVE")));
    fs::remove_dir_all(server.get_journal_directory()).unwrap();
    assert!(!is_undo_complete(&mut client));
    assert!(!is_undo_complete(&mut server.restart()));
}
