//! Sends random write commands from `COMMAND` to a server with rules and to a baseline without.

use std::collections::BTreeSet;

use fastrand::Rng;
use safestr_testkit::*;

/// `k:` keys are under the rule being tested, `a:` keys under `audit`, and the others under no
/// rule.
const KEY_NAMES: &[&str] = &["k:1", "k:2", "k:3", "k:4", "k:free", "a:1", "a:2", "u:1", "u:2"];
/// These commands are random, need another server, or have their own tests.
const EXCLUDED_COMMANDS: &[&str] =
    &["spop", "migrate", "swapdb", "flushall", "flushdb", "pfdebug", "restore-asking", "trimslots"];
/// The arguments of a command: K is a key, N a small number, T a TTL and V a value.
const ARG_TEMPLATES: &[&str] = &[
    "K",
    "K V",
    "K N",
    "K T",
    "K K",
    "K N V",
    "K T V",
    "K V V",
    "K V N",
    "K N N",
    "K K V",
    "K V K V",
    "K V V V V",
    "K 1 K",
    "K 2 K K",
    "K K K",
    "1 K V",
    "2 K V K V EX T",
    "K V EX T",
    "K V NX",
    "K V KEEPTTL",
    "K PERSIST",
    "K EX T",
    "K K LEFT RIGHT",
    "K K REPLACE",
    "K K DB N",
    "K K 0 -1",
    "OR K K K",
    "K 0 DUMP REPLACE",
    "K T DUMP",
    "K ALPHA STORE K",
    "K 9-* V V",
    "K 9-9 V V",
    "CREATE K V 0 MKSTREAM",
    "K SET u8 0 N",
    "K N N V",
    "K BEFORE V V",
    "1 K LEFT",
    "1 K MIN",
    "K 1 1 999 km STORE K",
    "K x 999 km STORE K",
    "K K FROMLONLAT 1 1 BYRADIUS 999 km",
    "K T NX",
    "K T GT",
    "K FIELDS 1 V V",
    "K T FIELDS 1 V",
];

fn list_write_commands(client: &mut Client) -> Vec<String> {
    let entries =
        client.run_command("COMMAND").get_items().into_iter().map(|info| info.get_items());
    let write_entries =
        entries.filter(|info| info[2].get_items().iter().any(|flag| flag.to_text() == "write"));
    let names = write_entries.map(|info| info[0].to_text().to_lowercase()).chain(["xgroup".into()]);
    let is_blocking_command =
        |name: &str| name.starts_with('b') && !name.starts_with("bit") || name == "xreadgroup";
    // Vector sets are randomized, so their dumps differ.
    let is_usable_command = |name: &String| {
        !is_blocking_command(name)
            && !name.starts_with(['v'])
            && !name.contains('.')
            && !EXCLUDED_COMMANDS.contains(&&**name)
    };
    names.filter(is_usable_command).collect::<BTreeSet<_>>().into_iter().collect()
}

fn expand_template<'a>(
    rng: &mut Rng,
    name: &str,
    template: impl Iterator<Item = &'a str>,
    dump: &[u8],
) -> Vec<Vec<u8>> {
    // The TTL is in the far future in every unit, from relative seconds to absolute milliseconds.
    let mut expand_token = |token: &str| match token {
        "K" => rng.choice(KEY_NAMES).unwrap().as_bytes().to_vec(),
        "N" => rng.choice(["0", "1", "2"]).unwrap().into(),
        "T" => "4000000000000".into(),
        "V" => rng.choice(["x", "y", "7000000"]).unwrap().into(),
        "DUMP" => dump.to_vec(),
        token => token.into(),
    };
    let args: Vec<_> = template.map(&mut expand_token).collect();
    [name.into()].into_iter().chain(args).collect()
}

/// Excludes a TTL of 1 or 2, which would expire during the test, and a huge array index, which
/// makes `DEBUG DIGEST` too slow.
fn is_command_excluded(command: &[Vec<u8>]) -> bool {
    let name = String::from_utf8_lossy(&command[0]);
    if name.starts_with("ar") {
        return command.iter().any(|token| token.len() > 6);
    }
    // `GT` with an equal TTL succeeds only if a millisecond has passed.
    if name.ends_with("expire") && command.iter().any(|token| token == b"GT") {
        return true;
    }
    (name.contains("expire") || name.ends_with("setex") && name != "msetex")
        && command.iter().any(|token| token.len() == 1)
}

fn assert_random_writes_match_baseline(mode: &str, seed: u64) {
    let (_server, mut client) = Server::start_with_rules("");
    let (_baseline, mut baseline_client) = Server::start_with_rules("");
    let names = list_write_commands(&mut baseline_client);
    let dump = baseline_client.assert_replies("RPUSH d x").run_command("DUMP d").to_bytes();
    let mut rng = Rng::with_seed(seed);
    let mut succeeded_names = BTreeSet::new();

    for round in 0..40 {
        // Grace ends only after the round, so that no command can copy a TTL of the rule's.
        let format_load_command = |grace_period| {
            format!(
                "SAFE.POLICY LOAD \"k:* {mode} ttl 10m max 1d type any grace {grace_period}; k:free exempt; a:* audit max 1d type any grace {grace_period}\""
            )
        };
        client.assert_replies("FLUSHALL").assert_replies(&format_load_command("1h"));
        baseline_client.assert_replies("FLUSHALL");
        let mut batch = Vec::new();
        for _ in 0..1_500 {
            let name = rng.choice(&names).unwrap();
            let template = rng.choice(ARG_TEMPLATES).unwrap().split(' ');
            let command = expand_template(&mut rng, name, template, &dump);
            if !is_command_excluded(&command) {
                batch.push(command);
            }
        }
        // In a transaction, `reject` refuses nothing, so both servers must give the same replies.
        let wrap_in_transaction =
            |command: &Vec<Vec<u8>>| [split_args("MULTI"), command.clone(), split_args("EXEC")];
        let uses_transactions = mode == "reject" || round % 2 == 0;
        let sent_commands = if uses_transactions {
            batch.iter().flat_map(wrap_in_transaction).collect()
        } else {
            batch.clone()
        };
        let (replies, expected) =
            (client.run_pipeline(&sent_commands), baseline_client.run_pipeline(&sent_commands));
        for (index, command) in batch.iter().enumerate() {
            let index = if uses_transactions { 3 * index + 2 } else { index };
            let command_text = String::from_utf8_lossy(&command.join(&b' ')).into_owned();
            assert_eq!(replies[index], expected[index], "{command_text} in round {round}");
            if !replies[index].to_string().contains('-') {
                succeeded_names.insert(command[0].clone());
            }
        }

        client.assert_replies(&format_load_command("0")).wait_until_idle();
        for db in 0..3 {
            [&mut client, &mut baseline_client]
                .into_iter()
                .for_each(|client| _ = client.assert_replies(&format!("SELECT {db}")));
            for key in KEY_NAMES {
                let get_type_and_ttl = |client: &mut Client| {
                    (
                        client.run_command(&format!("TYPE {key}")),
                        client.run_command(&format!("TTL {key}")).as_integer(),
                    )
                };
                let ((key_type, ttl), (expected_type, baseline_ttl)) =
                    (get_type_and_ttl(&mut client), get_type_and_ttl(&mut baseline_client));
                let has_field_ttl = client
                    .run_command(&format!("STR.INSPECT {key}"))
                    .get_field("verdict")
                    .matches_pattern("\"field-ttl\"");
                let is_key_covered = key.starts_with("k:") && *key != "k:free" && !has_field_ttl;
                let expected = match baseline_ttl {
                    -1 if is_key_covered => 600,
                    86_401.. if is_key_covered => 86_400,
                    unchanged_ttl => unchanged_ttl,
                };
                let is_key_state_expected = key_type == expected_type
                    && (ttl == expected
                        || (expected > 0
                            && ttl > 0
                            && (ttl - expected).abs() <= client.get_dataset_age_seconds()));
                assert!(
                    is_key_state_expected,
                    "{key} of database {db} has TTL {ttl}, not {expected}, in round {round}"
                );
            }
        }
        [&mut client, &mut baseline_client]
            .into_iter()
            .for_each(|client| _ = client.assert_replies("SELECT 0"));
        let get_value_digests =
            |client: &mut Client| client.run_command("DEBUG DIGEST-VALUE k:free a:1 a:2 u:1 u:2");
        assert_eq!(
            get_value_digests(&mut client),
            get_value_digests(&mut baseline_client),
            "round {round}"
        );
    }
    assert!(
        succeeded_names.len() * 10 >= names.len() * 7,
        "only {} of {} commands ever ran",
        succeeded_names.len(),
        names.len()
    );
}

#[test]
fn random_writes_match_the_baseline_under_repair() {
    assert_random_writes_match_baseline("repair", 1);
}

#[test]
fn random_writes_match_the_baseline_under_reject() {
    assert_random_writes_match_baseline("reject", 2);
}

/// For each command that can turn a valid TTL into a violation: a setup script and one such call.
fn find_ttl_loss_examples() -> Vec<(String, Vec<Vec<u8>>)> {
    let (_server, mut client) = ServerBuilder::without_module().start_and_connect();
    let dump = client.assert_replies("RPUSH d x").run_command("DUMP d").to_bytes();
    let keys = ["k:1", "k:2", "k:3", "k:4"];
    let mut rng = Rng::with_seed(3);
    let mut examples = Vec::new();
    for name in list_write_commands(&mut client) {
        let create_templates = ["SET _ 1", "SADD _ _ x", "GEOADD _ 1 1 x 1 1 _"];
        let mut candidates = create_templates.into_iter().flat_map(|create_template| {
            ARG_TEMPLATES.iter().map(move |template| (create_template, template))
        });
        examples.extend(candidates.find_map(|(create_template, template)| {
            let format_setup = |key| format!("{create_template}\nEXPIRE _ 300\n").replace('_', key);
            let setup_script = keys.map(format_setup).concat();
            let mut key_cycle = keys.iter().cycle();
            let template = template.split(' ').map(|token| match token {
                "K" => key_cycle.next().unwrap(),
                token => token,
            });
            let command = expand_template(&mut rng, &name, template, &dump);
            let mut batch: Vec<_> =
                ["FLUSHALL"].into_iter().chain(setup_script.lines()).map(split_args).collect();
            batch.extend((!is_command_excluded(&command)).then(|| command.clone()));
            batch.extend(keys.map(|key| split_args(&format!("TTL {key}"))));
            let replies = client.run_pipeline(&batch);
            let is_violation = |ttl: &Reply| ttl.as_integer() == -1 || ttl.as_integer() > 86_400;
            replies
                .iter()
                .rev()
                .take(keys.len())
                .any(is_violation)
                .then_some((setup_script, command))
        }));
    }
    examples
}

#[test]
fn every_command_that_can_lose_a_ttl_is_tracked() {
    let examples = find_ttl_loss_examples();
    assert!(examples.len() >= 22, "only {} commands were found", examples.len());
    let (_server, mut client) = Server::start_with_rules("");
    for (setup_script, command) in examples {
        let initial_repaired_count =
            client.assert_replies("SAFE.POLICY LOAD \"\"\nFLUSHALL").get_module_stat("repaired");
        client
            .assert_replies(&setup_script)
            .assert_replies("SAFE.POLICY SET k:* repair ttl 10m max 1d type any grace 0");
        let command_text = String::from_utf8_lossy(&command.join(&b' ')).into_owned();
        assert!(!client.run_args(&command).is_error(), "{command_text}");
        assert!(
            client.wait_until_idle().get_module_stat("repaired") > initial_repaired_count,
            "{command_text}"
        );
        assert_eq!(client.count_persistent_keys(), 0, "{command_text}");
    }
}
