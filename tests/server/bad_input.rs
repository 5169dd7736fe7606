//! Malformed input and extreme sizes.

use fastrand::Rng;
use safestr_testkit::*;

const COMMAND_NAMES: &str = "SET SAFE.SET SAFE.SET DELEX DIGEST MSETEX INCREX STR.INSPECT SAFE.SCAN SAFE.LOG SAFE.POLICY \
                        MSET SETNX GETSET SETEX GETEX EXPIRE PEXPIREAT PERSIST safe.route.set safe.route.string safe.route.expire";
const TEXT_ARGS: &str = "NX XX GET EX PX EXAT PXAT KEEPTTL PERSIST IFEQ IFNE BYINT BYFLOAT LBOUND UBOUND SATURATE ENX \
                     MATCH COUNT TYPE DEL HELP MSET EXPIRE GETEX SETEX 0 1 2 -1 1.5 inf nan 1e4932 99999999999 \
                     9223372036854775807 -9223372036854775808 18446744073709551616 %s%n%s * [ \\ audit ttl";
const BINARY_ARGS: &[&[u8]] =
    &[b"", b"\0", b"a\0b", b"\r\n+OK\r\n", b"\xff\xfe", b"k:\0", b"k:\r\n", b"no:%s", b"no:\xff"];

fn generate_command(rng: &mut Rng, command_names: &[&str], text_args: &[&str]) -> Vec<Vec<u8>> {
    let name = rng.choice(command_names).unwrap().as_bytes().to_vec();
    let arg_count = rng.usize(..7);
    let args = (0..arg_count).map(|index| match rng.u8(..10) {
        selector if selector < 2 || (index == 0 && selector < 8) => {
            rng.choice(BINARY_ARGS).unwrap().to_vec()
        }
        _ => rng.choice(text_args).unwrap().as_bytes().to_vec(),
    });
    [name].into_iter().chain(args).collect()
}

#[test]
fn million_random_commands_get_one_reply_each_and_leak_no_memory() {
    let (_server, mut client) = Server::start_with_rules(
        "k:* repair ttl 1m max 1h type any grace 0; no:* reject ttl 1m max 1h grace 0; 1 audit grace 0",
    );
    let (command_names, text_args): (Vec<_>, Vec<_>) =
        (COMMAND_NAMES.split_whitespace().collect(), TEXT_ARGS.split_whitespace().collect());
    let mut rng = Rng::with_seed(6);
    let mut memory_samples = Vec::new();
    client.mask_non_ascii_bytes();
    for _ in 0..10 {
        for round in 0..100 {
            let mut batch: Vec<_> = (0..1_000)
                .map(|_| generate_command(&mut rng, &command_names, &text_args))
                .collect();
            batch.push(split_args(&format!("ECHO {round}")));
            let replies = client.run_pipeline(&batch);
            assert_eq!(
                replies[1_000].to_string(),
                format!("\"{round}\""),
                "the reply count differs from the command count"
            );
        }
        client.assert_replies("FLUSHALL\nSLOWLOG RESET\nCONFIG RESETSTAT").wait_until_idle();
        memory_samples
            .push(client.get_info_number("used_memory") + client.get_module_stat("memory"));
    }
    // This bound detects a leak of one allocation per hundred commands.
    assert!(
        memory_samples[7..].iter().min().unwrap() - memory_samples[1..4].iter().max().unwrap()
            < 64 * 1024,
        "{memory_samples:?}"
    );
}

#[test]
fn random_policy_text_loads_atomically() {
    let (_server, mut client) = Server::start_with_rules("");
    let mut rng = Rng::with_seed(7);
    let tokens = [
        "a*",
        "*",
        "audit",
        "exempt",
        "repair ttl 1h",
        "ttl",
        "type",
        "any,",
        "0",
        ";",
        "#",
        "\n",
        "%s",
    ]
    .map(str::as_bytes);
    let (mut loaded_rule_count, mut digest) = (0, client.get_policy_digest());
    for _ in 0..3_000 {
        let token_count = rng.usize(..5);
        let policy_tokens: Vec<_> = (0..token_count)
            .map(|_| {
                *rng.choice(tokens.iter().chain(&BINARY_ARGS[..5]).collect::<Vec<_>>()).unwrap()
            })
            .collect();
        let reply = client.run_args(&[&b"SAFE.POLICY"[..], b"LOAD", &policy_tokens.join(&b' ')]);
        let previous_digest = std::mem::replace(&mut digest, client.get_policy_digest());
        assert!(
            reply.matches_pattern("OK")
                || (reply.matches_pattern("-ERR rule …") && digest == previous_digest),
            "{reply}"
        );
        loaded_rule_count +=
            client.get_module_stat("rules") * i64::from(reply.matches_pattern("OK"));
    }
    assert!(loaded_rule_count > 10);
}

#[test]
fn commands_handle_a_512_mb_value() {
    let (_server, mut client) = Server::start_with_rules("k repair ttl 10m");
    let value = vec![b'v'; 512 << 20];
    assert!(client.run_args(&[&b"SAFE.SET"[..], b"k", &value]).matches_pattern("OK"));
    let digest = client.run_command("DIGEST k").to_text();
    assert_eq!(client.run_command("STR.INSPECT k").get_field("length").as_integer(), 512 << 20);
    assert!(
        client
            .run_args(&[&b"SET"[..], b"k", &value, b"IFDEQ", digest.as_bytes()])
            .matches_pattern("OK")
    );
    assert!(
        client
            .wait_until_idle()
            .assert_replies("TTL k => ~600")
            .run_args(&[&b"DELEX"[..], b"k", b"IFEQ", &value])
            .matches_pattern("1")
    );
}

#[test]
fn commands_handle_many_keys_and_long_keys() {
    let (_server, mut client) = Server::start_with_rules(&format!(
        "*{}b* reject ttl 1m; k:* reject ttl 1m",
        "a?".repeat(400)
    ));
    let pairs = (0..100_000).flat_map(|index| [format!("k:{index}"), "v".into()]);
    let command: Vec<_> = ["MSETEX".into(), "100000".into()]
        .into_iter()
        .chain(pairs)
        .chain(["EX".into(), "99".into()])
        .collect();
    assert!(client.run_args(&command).matches_pattern("1"));
    assert!(client.run_args(&command[..200_002]).matches_pattern("-TTLPOLICY…"));
    assert!(client.run_args(&["SET", &"a".repeat(4 << 20), "v"]).matches_pattern("OK"));
}
