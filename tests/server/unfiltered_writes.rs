//! Writes that the command filter did not match to a rule, because they preceded the rule or used
//! another command name.

use safestr_testkit::*;

use crate::ttl_loss::{ExecutionContext, MarkedOutcome, list_ttl_loss_cases, run_case};

const RULE: &str = "k:* repair ttl 10m max 1d type any grace 0";

#[test]
fn client_commands_do_not_change_the_event_subscription() {
    let (_server, mut client) = Server::start_with_rules(RULE);
    let initial_events = client.get_info_field("safestr", "safestr_events").unwrap();
    list_ttl_loss_cases().for_each(|(case, _)| {
        _ = run_case(
            client.assert_replies("FLUSHALL"),
            case,
            ExecutionContext::Direct,
            MarkedOutcome::Accepted,
        )
    });
    assert_eq!(
        client.wait_until_idle().get_info_field("safestr", "safestr_events").unwrap(),
        initial_events
    );
    assert_ne!(initial_events, "none");
}

#[test]
fn each_ttl_loss_is_repaired_on_keys_that_predate_the_rule() {
    let (_server, mut client) = Server::start_with_rules("");
    for context in
        [ExecutionContext::Direct, ExecutionContext::Transaction, ExecutionContext::Script]
    {
        for (case, expected_ttl) in list_ttl_loss_cases() {
            let separator_index = case.trim_end_matches("; SELECT 0").rfind("; ");
            let (setup_commands, last_command) = separator_index
                .map_or(("PING", case), |separator_index| {
                    (&case[..separator_index], &case[separator_index + 2..])
                });
            client.assert_replies("SAFE.POLICY LOAD \"\"\nFLUSHALL");
            run_case(
                &mut client,
                setup_commands,
                ExecutionContext::Direct,
                MarkedOutcome::Accepted,
            );
            let mode = if context == ExecutionContext::Transaction { "reject" } else { "repair" };
            client.assert_replies(&format!("SAFE.POLICY SET {}", RULE.replace("repair", mode)));
            run_case(&mut client, last_command, context, MarkedOutcome::Accepted);
            let ttl = client.assert_replies("SELECT 0").wait_until_idle().run_command("TTL k:1");
            assert!(
                client.matches_ttl(&ttl, expected_ttl),
                "{case} in {context:?} left a TTL of {ttl}"
            );
        }
    }
}

#[test]
fn existing_key_overwritten_with_keepttl_is_repaired() {
    for write_command in
        ["SET k:1 b KEEPTTL", "SET k:1 b IFNE x KEEPTTL", "MSETEX 2 a b k:1 b KEEPTTL"]
    {
        for (setup_command, expected_ttl) in [("SET k:1 a", 600), ("SET k:1 a EX 999999", 86_400)] {
            let (_server, mut client) = Server::start_with_rules("");
            client.assert_replies(&format!(
                "{setup_command}\nSAFE.POLICY SET {RULE}\n{write_command}"
            ));
            client.wait_until_idle().assert_replies(&format!("TTL k:1 => ~{expected_ttl}"));
        }
    }
}

#[test]
fn command_queued_before_the_rule_is_tracked() {
    let (server, mut client) = Server::start_with_rules("");
    let mut waiting_client = server.connect();
    waiting_client.assert_replies("SET k:1 a EX 99\nMULTI\nPERSIST k:1");
    client.assert_replies(&format!("SAFE.POLICY SET {RULE}"));
    waiting_client
        .assert_replies("EXEC => [1]")
        .wait_until_idle()
        .assert_replies("TTL k:1 => ~600");
}

#[test]
fn command_paused_before_the_rule_is_tracked() {
    let (server, mut client) = Server::start_with_rules("");
    let mut waiting_client = server.connect();
    client.assert_replies("SET k:1 a EX 99\nCLIENT PAUSE 600000 WRITE");
    waiting_client.send_command("PERSIST k:1");
    wait_until("the pause blocks PERSIST", || {
        client.get_info_field("clients", "blocked_clients").unwrap() == "1"
    });
    client.assert_replies(&format!("SAFE.POLICY SET {RULE}\nCLIENT UNPAUSE"));
    assert!(waiting_client.read_reply().matches_pattern("1"));
    client.wait_until_idle().assert_replies("TTL k:1 => ~600");
}

/// An unpaused client runs its command only after the transaction that unpaused it.
#[test]
fn command_unpaused_in_the_transaction_that_sets_the_rule_is_tracked() {
    let (server, mut client) = Server::start_with_rules("");
    let mut waiting_client = server.connect();
    client.assert_replies("SET k:1 a EX 99\nCLIENT PAUSE 600000 WRITE");
    waiting_client.send_command("PERSIST k:1");
    wait_until("the pause blocks PERSIST", || client.get_info_number("blocked_clients") == 1);
    let exec_reply = client
        .assert_replies(&format!("MULTI\nCLIENT UNPAUSE\nSAFE.POLICY SET {RULE}\nTTL k:1"))
        .run_command("EXEC");
    assert!(
        client.matches_ttl(&exec_reply.get_items()[2], 99)
            && waiting_client.read_reply().matches_pattern("1"),
        "{exec_reply}"
    );
    client.wait_until_idle().assert_replies("TTL k:1 => ~600");
}

/// The server accepts such a name if it hashes to the bucket of the real name. Valkey 8.1 and later
/// also compare one byte of the hash, so they need many more attempts.
#[test]
fn command_name_with_a_nul_byte_is_tracked() {
    let (_server, mut client) = Server::start_with_rules(RULE);
    client.assert_replies("SET k:1 a EX 99");
    let mut batch_starts = (0..3_000_000).step_by(2_000);
    let is_name_accepted = batch_starts.any(|start_index| {
        client.send_bulk_commands(start_index..start_index + 2_000, "\"PERSIST\\x00%\" k:1") < 2_000
    });
    assert!(is_name_accepted, "the server accepted no name with a NUL byte");
    client.wait_until_idle().assert_replies("TTL k:1 => ~600");
}

#[test]
fn renamed_command_is_tracked() {
    for (name, write_command) in
        [("MSET", "other k:1 b"), ("BITOP", "other NOT k:1 k:1"), ("PERSIST", "other k:1")]
    {
        let rename_config = format!("rename-command {name} other");
        let (_server, mut client) =
            ServerBuilder::with_rules(RULE).with_config(&rename_config).start_and_connect();
        client
            .assert_replies("SET k:1 a EX 99")
            .assert_replies(write_command)
            .wait_until_idle()
            .assert_replies("TTL k:1 => ~600");
    }
}

#[test]
fn replica_tracks_the_first_ttl_loss_from_its_primary() {
    for write_command in ["MSET k:1 b", "PERSIST k:1", "SET k:1 b", "EXPIRE k:1 999999"] {
        let (primary, mut writer) = ServerBuilder::without_module().start_and_connect();
        let (replica, mut client) = Server::start_with_rules(RULE);
        replica.replicate_from(&primary);
        writer.assert_replies("SET k:1 a EX 99").assert_replies(write_command);
        replica.wait_until_synced_with(&primary);
        let ttl =
            client.assert_replies("REPLICAOF NO ONE").wait_until_idle().run_command("TTL k:1");
        assert!(
            client.matches_ttl(&ttl, 600) || client.matches_ttl(&ttl, 86400),
            "{write_command} left a TTL of {ttl}"
        );
    }
}
