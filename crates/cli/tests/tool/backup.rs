//! `--backup`: undo restores keys that have expired.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use safestr_testkit::*;

use crate::sweeper::*;

const BACKUP_OPTION: &str = "--backup $DIR/backup";
const SHORT_RULES: &str = "k:* repair ttl 1s max 1s type any sweep";

fn wait_until_expired(client: &mut Client, keys: &str) {
    wait_until("the keys expire", || {
        client.run_command(&format!("EXISTS {keys}")).as_integer() == 0
    });
}

#[test]
fn undo_restores_expired_keys_and_replaces_none() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let (sweeper, url) =
        (Sweeper::new("k:twice repair ttl 1s sweep"), create_sweep_user(&server, ""));
    client.assert_replies("SET k:twice old");
    assert_eq!(sweeper.sweep_keys(&url, BACKUP_OPTION), 1);
    wait_until_expired(&mut client, "k:twice");
    assert_eq!(sweeper.undo_keys(&url, BACKUP_OPTION), 1);
    client.assert_replies(
        "SET k:twice new\nHSET k:hash f v\nSET k:again old\nSET k:capped v EX 9000\nSET j:1 v\nSET j:2 v
        SELECT 2\nRPUSH k:list a b\nSELECT 0",
    );
    sweeper.set_rules(&format!("{SHORT_RULES}; j:* repair ttl 1h sweep"));
    assert_eq!(sweeper.sweep_keys(&url, BACKUP_OPTION), 7);
    assert_eq!(
        fs::metadata(sweeper.get_path("backup")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let journal: Vec<_> =
        sweeper.list_journal_files().iter().flat_map(|path| fs::read(path).unwrap()).collect();
    assert!(!String::from_utf8_lossy(&journal).contains("k:capped"));
    wait_until_expired(client.assert_replies("SELECT 2"), "k:list");
    wait_until_expired(client.assert_replies("SELECT 0"), "k:twice k:hash k:again k:capped");
    client.assert_replies("SET k:again new\nDEL j:2");

    assert_eq!(sweeper.undo_keys(&url, &format!("{BACKUP_OPTION} --match k:h* --dry-run")), 1);
    assert_eq!(sweeper.undo_keys(&url, &format!("{BACKUP_OPTION} --db 2")), 1);
    client.assert_replies("EXISTS k:hash => 0");
    assert_eq!(
        [sweeper.undo_keys(&url, BACKUP_OPTION), sweeper.undo_keys(&url, BACKUP_OPTION)],
        [4, 0]
    );
    client.assert_replies(
        r#"MGET k:twice k:again j:2 => ["new", "new", nil]
        HGET k:hash f => "v"
        TTL k:hash => -1
        TTL j:1 => -1
        TTL k:capped => ~9000
        SELECT 2
        LRANGE k:list 0 -1 => ["a", "b"]"#,
    );
}

#[test]
fn a_damaged_backup_is_reported_and_another_file_is_never_overwritten() {
    let (server, mut client) = start_leaking_server(3);
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    sweeper
        .run_sweep(&url, "--yes --json --backup $DIR/ttl.rules")
        .assert_error("not a backup file");
    sweeper.run_undo(&url, "--yes --backup $DIR/missing").assert_error("cannot read the backup");
    assert_eq!(
        (
            fs::read_to_string(sweeper.get_path("ttl.rules")).unwrap(),
            client.count_persistent_keys()
        ),
        (RULES.into(), 3)
    );
    sweeper
        .run_sweep(&create_sweep_user(&server, "-dump"), &format!("--yes {BACKUP_OPTION}"))
        .assert_error("--backup needs DUMP");

    assert_eq!(sweeper.sweep_keys(&url, BACKUP_OPTION), 3);
    let mut bytes = fs::read(sweeper.get_path("backup")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(sweeper.get_path("backup"), &bytes).unwrap();
    sweeper.assert_incomplete_undo(&url, BACKUP_OPTION, 3, "a block of the backup is damaged");
    fs::write(sweeper.get_path("backup"), &bytes[..bytes.len() - 1]).unwrap();
    sweeper.assert_incomplete_undo(&url, BACKUP_OPTION, 0, "the backup is truncated");
}

#[test]
fn key_swept_twice_is_restored_with_its_latest_value_and_original_ttl() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let (sweeper, url) = (Sweeper::new("k:journal repair ttl 1h sweep"), server.get_url());
    client.assert_replies("MSET k:journal old k:backup old k:passed old");
    assert_eq!(sweeper.sweep_keys(&url, ""), 1);
    sweeper.set_rules("k:backup repair ttl 1h sweep; k:passed repair ttl 10s max 10s sweep");
    assert_eq!(sweeper.sweep_keys(&url, &format!("{BACKUP_OPTION} --journal $DIR/lost")), 2);
    client.assert_replies(
        "SET k:journal new KEEPTTL\nSET k:backup new KEEPTTL\nSET k:passed new KEEPTTL",
    );
    let expiry_time = std::time::Instant::now() + std::time::Duration::from_secs(10);
    sweeper.set_rules(SHORT_RULES);
    assert_eq!(sweeper.sweep_keys(&url, BACKUP_OPTION), 3);
    wait_until("the first deadline of k:passed is over", || {
        std::time::Instant::now() > expiry_time
    });
    wait_until_expired(&mut client, "k:journal k:backup k:passed");

    assert_eq!(
        [
            sweeper.undo_keys(&url, &format!("{BACKUP_OPTION} --dry-run")),
            sweeper.undo_keys(&url, BACKUP_OPTION)
        ],
        [3, 3]
    );
    client.assert_replies(r#"MGET k:journal k:backup k:passed => ["new", "new", "new"]"#);
    assert_eq!(client.count_persistent_keys(), 3);
}

#[test]
fn backup_contains_the_keys_of_one_server() {
    let [(server, _), (other_server, mut other_client)] = [3, 2].map(start_leaking_server);
    let (sweeper, other_url) = (Sweeper::new(RULES), other_server.get_url());
    assert_eq!(sweeper.sweep_keys(&server.get_url(), BACKUP_OPTION), 3);
    let address = server.get_address();
    sweeper
        .run_sweep(&other_url, &format!("--yes --json {BACKUP_OPTION}"))
        .assert_error(&format!("it has the keys of {address}"));
    assert_eq!(other_client.count_persistent_keys(), 2);
    sweeper
        .run_undo(&other_url, &format!("--yes {BACKUP_OPTION}"))
        .assert_error(&format!("the backup has the keys of {address}"));
    assert_eq!(sweeper.undo_keys(&other_url, &format!("{BACKUP_OPTION} --force")), 0);

    other_server.replicate_from(&server);
    other_client.assert_replies("REPLICAOF NO ONE");
    server.replicate_from(&other_server);
    assert_eq!(sweeper.undo_keys(&other_url, BACKUP_OPTION), 3);
}

#[test]
fn evicted_keys_make_an_undo_with_a_backup_incomplete() {
    let (server, mut client) = start_leaking_server(20);
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    assert_eq!(sweeper.sweep_keys(&url, BACKUP_OPTION), 20);
    client.assert_replies("CONFIG SET maxmemory-policy volatile-random\nCONFIG SET maxmemory 1");
    wait_until("the keys are evicted", || client.run_command("DBSIZE").as_integer() == 0);
    client.assert_replies("CONFIG SET maxmemory 0");
    sweeper.assert_incomplete_undo(&url, BACKUP_OPTION, 0, "the server has evicted keys");
}

#[test]
fn an_undo_without_a_backup_reports_expired_keys() {
    let (server, mut client) = start_leaking_server(2);
    let (sweeper, url) = (Sweeper::new(SHORT_RULES), server.get_url());
    assert_eq!(sweeper.sweep_keys(&url, ""), 2);
    wait_until_expired(&mut client, "k:0 k:1");
    sweeper.run_undo(&url, "--yes").assert_output(
        0,
        "Restored 0 keys.…at least 2 changes…--backup…",
        "",
    );
}
