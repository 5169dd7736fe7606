//! The effect of each mode on commands that lose a TTL, and on correct code.

use safestr_testkit::*;

use crate::ttl_loss::{ExecutionContext, MarkedOutcome, list_ttl_loss_cases, run_case};

fn assert_mode_handles_ttl_losses(mode: &str) {
    let (_server, mut client) =
        Server::start_with_rules(&format!("k:* {mode} ttl 10m max 1d type any grace 20ms"));
    let (_baseline, mut baseline_client) = Server::start_with_rules("");
    let contexts = [
        ExecutionContext::Direct,
        ExecutionContext::Transaction,
        ExecutionContext::Script,
        ExecutionContext::Function,
    ];
    for context in contexts.into_iter().filter(|&context| {
        context != ExecutionContext::Function || get_server_version().redis_version >= (7, 0)
    }) {
        for (case, repaired_ttl) in list_ttl_loss_cases() {
            let is_command_refused =
                mode == "reject" && context == ExecutionContext::Direct && case.contains('!');
            let marked_outcome =
                if is_command_refused { MarkedOutcome::Refused } else { MarkedOutcome::Accepted };
            let replies =
                run_case(client.assert_replies("FLUSHALL"), case, context, marked_outcome);
            let expected = run_case(
                baseline_client.assert_replies("FLUSHALL"),
                case,
                context,
                MarkedOutcome::Accepted,
            );
            let ttl = client.wait_until_idle().run_command("TTL k:1");
            if is_command_refused {
                assert!(
                    ttl.matches_pattern("-2")
                        || client.matches_ttl(&ttl, 300)
                        || client.matches_ttl(&ttl, 9),
                    "{case}: {ttl}"
                );
                continue;
            }
            assert_eq!(replies, expected, "{case} in {context:?}");
            let baseline_ttl = baseline_client.run_command("TTL k:1").as_integer();
            let is_ttl_expected = if mode == "audit" {
                (ttl.as_integer() - baseline_ttl).abs() <= client.get_dataset_age_seconds()
                    && (ttl.as_integer() < 0) == (baseline_ttl < 0)
            } else {
                client.matches_ttl(&ttl, repaired_ttl)
            };
            assert!(is_ttl_expected, "{case} in {context:?} left a TTL of {ttl}");
            assert_eq!(
                client.run_command("DUMP k:1"),
                baseline_client.run_command("DUMP k:1"),
                "{case} in {context:?}"
            );
            assert_eq!(
                client.run_command("TTL other").as_integer() < 0,
                baseline_client.run_command("TTL other").as_integer() < 0,
                "{case}"
            );
        }
    }
}

#[test]
fn audit_mode_changes_nothing() {
    assert_mode_handles_ttl_losses("audit");
}

#[test]
fn repair_mode_repairs_every_ttl_loss() {
    assert_mode_handles_ttl_losses("repair");
}

#[test]
fn reject_mode_refuses_direct_commands_and_repairs_the_others() {
    assert_mode_handles_ttl_losses("reject");
}

#[test]
fn correct_code_keeps_its_replies_and_ttls() {
    for mode in ["repair", "reject"] {
        let (_server, mut client) =
            Server::start_with_rules(&format!("k:* {mode} ttl 10m max 1d grace 1h"));
        client.assert_replies(&format!(
            r#"MULTI
            MSET k:a 1 k:b 2
            EXPIRE k:a 300
            EXPIRE k:b 300
            EXEC => [OK, 1, 1]
            SET k:c 1 EX 300
            EXPIRE k:c 0 => 1
            INCRBY k:d 1 => 1
            TTL k:d => -1
            EXPIRE k:d 60 NX => 1
            EVAL "local n = redis.call('INCRBY', KEYS[1], 1) if n == 1 then redis.call('EXPIRE', KEYS[1], 50) end return n" 1 k:e => 1
            SET k:f token NX PX 100000 => OK
            EVAL "if redis.call('GET', KEYS[1]) == 'token' then return redis.call('PEXPIRE', KEYS[1], 200000) end" 1 k:f => 1
            MULTI
            SET k:g 0
            EXPIRE k:g 60 NX
            SET k:h 0
            EXPIRE k:h 80000 LT
            EXEC => [OK, 1, OK, 1]
            LPUSH k:queue job
            HSET k:job state new
            EXPIRE k:job 99999999 => 1
            PERSIST k:job => 1
            EXPIRE k:gone 99999999 => 0
            ZADD k:tags 1 a
            SAFE.POLICY SET k:* {mode} ttl 10m max 1d grace 0"#
        ));
        client.wait_until_idle().assert_replies(
            "TTL k:a => ~300\nTTL k:b => ~300\nTTL k:c => -2\nTTL k:d => ~60\nTTL k:e => ~50\nTTL k:f => ~200
            TTL k:g => ~60\nTTL k:h => ~80000\nTTL k:queue => -1\nTTL k:job => -1\nTTL k:tags => -1",
        );
        assert_eq!(client.get_module_stat("repaired") + client.get_module_stat("refused"), 0);
    }
}

#[test]
fn plain_set_waits_for_the_application_ttl() {
    let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1d grace 1h");
    client.assert_replies(
        "SET k:1 a\nEXPIRE k:1 60 NX => 1
        SET k:2 a\nEXPIRE k:2 2592000 LT => 1
        SET k:3 a IFNE x\nTTL k:3 => -1\nEXPIRE k:3 70
        SET k:4 a
        SAFE.POLICY SET k:* repair ttl 1d grace 0",
    );
    client
        .wait_until_idle()
        .assert_replies("TTL k:1 => ~60\nTTL k:2 => ~2592000\nTTL k:3 => ~70\nTTL k:4 => ~86400");
    assert_eq!((client.get_module_stat("flagged"), client.get_module_stat("repaired")), (4, 1));
}

#[test]
fn refusal_ignores_the_condition_and_omits_the_key_name() {
    let (_server, mut client) = Server::start_with_rules("session:* reject ttl 30m max 31d");
    client.assert_replies(
        "SET session:secret x => -TTLPOLICY keys matching 'session:*' need a TTL: add EX or PX
        SET session:secret x XX => -TTLPOLICY…
        GETEX session:secret EX 99999999 => -TTLPOLICY…
        SET session:secret x EX 2678400 => OK
        SETNX session:secret x => -TTLPOLICY keys matching 'session:*' need a TTL: use SET with NX and EX or PX
        SET session:secret y IFEQ wrong => -TTLPOLICY…
        EXPIRE session:secret 2678401 => -TTLPOLICY keys matching 'session:*' may live at most 31d: shorten the TTL, or check its unit",
    );
}

#[test]
fn malformed_or_compliant_commands_get_the_builtin_reply() {
    let (_server, mut client) =
        Server::start_with_rules("k* reject ttl 10m max 1h type string,set");
    let (_baseline, mut baseline_client) = ServerBuilder::without_module().start_and_connect();
    for protocol in [2, 3] {
        for command in [
            &format!("HELLO {protocol}"),
            "FLUSHALL",
            "SET k",
            "SET k v EX",
            "SET k v EX 0",
            "SET k v NX XX",
            "SETEX k -1 v",
            "SET k v EX 9223372036854775807",
            "SETEX k x v",
            "MSET k v k2",
            "SETNX k",
            "GETEX k EX 99999 PERSIST",
            "PERSIST k",
            "GETEX k PERSIST",
            "SET k v EX 99",
            "EXPIRE k 99999 NX XX",
            "EXPIRE k 99999 SOON",
            "EXPIRE k 9223372036854775807",
            "EXPIRE k 1.5",
            "PERSIST k k",
            "PEXPIREAT k 1",
            "EXISTS k",
            "RPUSH k a",
            "GETSET k v",
            "SET k v GET",
            "GETEX k EX 99999",
            "EXPIRE k 99999",
            "PERSIST k",
            "PERSIST k",
        ] {
            let (reply, expected) =
                (client.run_command(command), baseline_client.run_command(command));
            // On Redis 6.2, the module implements the conditions of `EXPIRE`, and so their errors.
            let is_backport_error = expected
                .matches_pattern("-ERR wrong number of arguments for 'expire'…")
                && reply.is_error();
            assert!(
                command.starts_with("HELLO") || is_backport_error || reply == expected,
                "{command}: {reply}, not {expected}"
            );
        }
    }
}
