//! The rule option `sweep`, which alone changes keys that predate their rule.

use safestr_testkit::*;

const SWEEP_RULE: &str = "k:* repair ttl 10000 max 1d sweep";

#[test]
fn existing_keys_change_only_under_sweep_and_get_jittered_ttls() {
    let (_server, mut client) = Server::start_with_rules("");
    client.populate_keys(1_000, "SET k:% v").assert_replies(
        "SET k:long v EX 999999\nSET k:fine v EX 99\nSET k:free v\nRPUSH k:list v\nSET other v
        SELECT 15\nSET k:far v\nSELECT 0
        SAFE.POLICY LOAD \"k:* repair ttl 10000 max 1d grace 0; k:free exempt; o* repair ttl 9 grace 0\"",
    );
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 1_003);

    wait_until("the keys are idle", || {
        client.run_command("OBJECT IDLETIME k:999").as_integer() >= 2
    });
    client.assert_replies(&format!("SAFE.POLICY SET {SWEEP_RULE}")).wait_until_idle();
    assert!(client.run_command("OBJECT IDLETIME k:999").as_integer() >= 2);
    let ttls: Vec<_> = (0..1_000)
        .map(|index| client.run_command(&format!("TTL k:{index}")).as_integer())
        .collect();
    let (min_ttl, max_ttl) = (*ttls.iter().min().unwrap(), *ttls.iter().max().unwrap());
    let age_seconds = client.get_dataset_age_seconds();
    assert!((10_000 - age_seconds..10_050).contains(&min_ttl), "{min_ttl}");
    assert!((10_950 - age_seconds..=11_000).contains(&max_ttl), "{max_ttl}");
    client.assert_replies("TTL k:long => ~86400\nTTL k:fine => ~99\nTTL k:free => -1\nTTL k:list => -1\nTTL other => -1");
    assert!(client.assert_replies("SELECT 15").run_command("TTL k:far").as_integer() > 0);
    assert_eq!((client.get_module_stat("swept"), client.get_module_stat("repaired")), (1_002, 0));
}

#[test]
fn sweep_skips_keys_in_grace() {
    let (_server, mut client) = Server::start_with_rules("");
    client.assert_replies(
        "SET k:old v\nMULTI\nSAFE.POLICY SET k:* repair ttl 10m grace 1h sweep\nINCR k:new\nEXEC",
    );
    wait_until("the sweep ends", || client.get_module_stat("sweep_running") == 0);
    assert!(client.run_command("TTL k:old").as_integer() > 0);
    client.assert_replies("TTL k:new => -1");
}

#[test]
fn loaded_keys_are_repaired_only_by_the_startup_sweep() {
    for persistence_config in ["appendonly no", "appendonly yes\nappendfsync always"] {
        let (mut server, mut client) = ServerBuilder::with_rules("x audit")
            .with_config(persistence_config)
            .start_and_connect();
        client.populate_keys(100, "SET k:% v").assert_replies("INCR k:n\nRENAME k:n k:m\nSAVE");
        let mut client = server
            .restart_with_config(|config| config.replace("x audit", "k:* reject ttl 1h grace 0"));
        assert_eq!(client.wait_until_idle().count_persistent_keys(), 101);
        let mut client = server.restart_with_config(|config| config.replace("grace 0", "sweep"));
        assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
    }
}

#[test]
fn sweep_is_deferred_on_a_replica_until_promotion() {
    let (primary, mut client) = ServerBuilder::without_module().start_and_connect();
    let (replica, mut replica_client) = Server::start_with_rules(SWEEP_RULE);
    client.populate_keys(100, "SET k:% v");
    replica.replicate_from(&primary);
    assert_eq!(replica_client.wait_until_idle().count_persistent_keys(), 100);
    assert_eq!(
        replica_client.assert_replies("REPLICAOF NO ONE").wait_until_idle().count_persistent_keys(),
        0
    );
}

const KEY_COUNT: i64 = 100_000;

/// Starts a sweep of database 1, and runs `command` when some of its keys have a TTL and some have
/// none. Returns the number of keys that had none.
fn run_during_sweep(command: &str) -> (Server, Client, i64) {
    const PAUSE_WRITES_COMMAND: &str = "CLIENT PAUSE 600000 WRITE";
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies(&format!(
        "SELECT 1\nDEBUG POPULATE {KEY_COUNT} k\nSELECT 0\n{PAUSE_WRITES_COMMAND}\nSAFE.POLICY SET {SWEEP_RULE}"
    ));
    // A pause suspends the sweep, which then retries from a timer. The server itself times `WAIT`, so
    // each pipeline lets the sweep run for a few milliseconds, however late this thread is scheduled.
    // A `WAIT` ends at the server's first wakeup after its timeout. The cron and an early wakeup for
    // the timer may each precede the retry, so a single `WAIT` could miss every retry.
    let mut commands = vec![split_args("CLIENT UNPAUSE")];
    commands.extend(["WAIT 1 2"; 4].map(split_args));
    commands.push(split_args(PAUSE_WRITES_COMMAND));
    wait_until("the sweep has changed a key", || {
        client.run_pipeline(&commands);
        client.get_module_stat("swept") > 0
    });
    let persistent_count = client.count_persistent_keys_in_db(1);
    assert!((1..KEY_COUNT).contains(&persistent_count), "{persistent_count}");
    let progress_stats =
        ["sweep_running", "sweep_total"].map(|field| client.get_module_stat(field));
    assert_eq!(progress_stats, [1, KEY_COUNT]);
    // No timer runs between the commands of one pipeline.
    let replies = client.run_pipeline(&["CLIENT UNPAUSE", command].map(split_args));
    assert!(!replies[1].is_error(), "{replies:?}");
    (server, client, persistent_count)
}

#[test]
fn sweep_completes_after_swapdb() {
    let (_server, mut client, _) = run_during_sweep("SWAPDB 0 1");
    assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
    assert_eq!(client.run_command("DBSIZE").as_integer(), KEY_COUNT);
}

#[test]
fn sweep_ends_after_flushall() {
    let (_server, mut client, persistent_count) = run_during_sweep("FLUSHALL");
    assert_eq!(client.wait_until_idle().get_module_stat("swept"), KEY_COUNT - persistent_count);
}

#[test]
fn deleting_the_rule_cancels_the_sweep() {
    let (_server, mut client, persistent_count) = run_during_sweep("SAFE.POLICY DEL k:*");
    assert_eq!(client.get_module_stat("sweep_running"), 0);
    sleep_ms(50);
    assert_eq!(client.count_persistent_keys_in_db(1), persistent_count);
    assert_eq!(client.get_module_stat("swept"), KEY_COUNT - persistent_count);
}

#[test]
fn key_named_in_a_discarded_transaction_is_swept() {
    let (server, mut client) = Server::start_with_rules("");
    let mut transaction_client = server.connect();
    client.assert_replies("SET k:named v\nSET k:other v");
    transaction_client.assert_replies("MULTI\nEXPIRE k:named 99");
    client.assert_replies("SAFE.POLICY SET k:* repair ttl 10m max 10m sweep");
    wait_until("the sweep ends", || client.get_module_stat("sweep_running") == 0);
    transaction_client.assert_replies("DISCARD");
    wait_until("the key is swept", || client.count_persistent_keys() == 0);
}
