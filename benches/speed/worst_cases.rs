//! The traffic and the rules that cost the module most, beside a module with empty callbacks.

use safestr_testkit::*;

use crate::measure::*;
use crate::traffic::{start_noop_module_server, start_server_with_past_violations};

const KEY_COUNT: usize = 51_200;
/// Five times what the cache of deadlines holds.
const LARGE_KEY_COUNT: usize = 512_000;
const TRANSACTION_LEN: usize = 3_200;

#[derive(Clone)]
struct WorstCase {
    name: &'static str,
    key_count: usize,
    rules: String,
    format_key: fn(usize) -> String,
    /// The number of keys in a round trip, and the number of round trips in a pipeline.
    batch: (usize, usize),
    create_round_trip: fn(&[String]) -> RoundTrip,
}

fn create_set(keys: &[String]) -> RoundTrip {
    RoundTrip::new(&["SET", &keys[0], "100000", "EX", "5000"], OK_REPLY)
}

fn create_incr(keys: &[String]) -> RoundTrip {
    RoundTrip::new(&["INCR", &keys[0]], ":100001\r\n")
}

fn create_set_and_expire(keys: &[String]) -> RoundTrip {
    RoundTrip::new(&["SET", &keys[0], "value"], OK_REPLY)
        .append_command(&["EXPIRE", &keys[0], "5000"], ":1\r\n")
}

fn create_transaction(keys: &[String]) -> RoundTrip {
    let queue_set = |transaction: RoundTrip, key: &String| {
        transaction.append_command(&["SET", key, "value", "EX", "5000"], "+QUEUED\r\n")
    };
    let reply = format!("*{}\r\n{}", keys.len(), OK_REPLY.repeat(keys.len()));
    keys.iter()
        .fold(RoundTrip::new(&["MULTI"], OK_REPLY), queue_set)
        .append_command(&["EXEC"], &reply)
}

fn create_mset(keys: &[String]) -> RoundTrip {
    let pairs = keys.iter().flat_map(|key| [key, "value"]);
    RoundTrip::new(&["MSET"].into_iter().chain(pairs).collect::<Vec<_>>(), OK_REPLY)
}

fn format_renew_rules(format_pattern: fn(usize) -> String) -> String {
    (0..1_000).map(|index| format!("{} repair ttl 1h renew;", format_pattern(index))).collect()
}

fn list_cases() -> [WorstCase; 10] {
    let create_case = |name, create_round_trip| WorstCase {
        name,
        key_count: KEY_COUNT,
        rules: format_rules(100, "repair"),
        format_key: |index| format!("app{}:x:{index}", index % 100),
        batch: (1, 64),
        create_round_trip,
    };
    let renew_case = WorstCase {
        rules: format_rules(100, "repair").replace(';', " renew;"),
        ..create_case("`INCR` under `renew`", create_incr)
    };
    let class_case = WorstCase {
        rules: format_renew_rules(|index| {
            format!("*:user:[{}x][{}x][{}x]*", index / 100, index / 10 % 10, index % 10)
        }),
        format_key: |index| format!("shop:user:{:03}:{index}", index % 1_000),
        ..create_case("the same, 1,000 rules like `*:user:[0x][0x][7x]*`", create_incr)
    };
    [
        create_case("`SET EX`", create_set),
        create_case("`SET`, then `EXPIRE`", create_set_and_expire),
        WorstCase {
            batch: (TRANSACTION_LEN, 1),
            ..create_case("`MULTI` of 3,200 `SET EX`", create_transaction)
        },
        WorstCase {
            format_key: |index| format!("other:{index}"),
            batch: (100, 8),
            ..create_case("`MSET` of 100 keys that no rule covers", create_mset)
        },
        renew_case.clone(),
        class_case.clone(),
        WorstCase {
            rules: format_renew_rules(|index| {
                format!("app{}:*:entity{}:*", index / 25, index % 25)
            }),
            format_key: |index| format!("app{}:t{index}:entity{}:1", index % 40, index / 40 % 25),
            ..create_case("the same, 1,000 rules like `app3:*:entity7:*`", create_incr)
        },
        WorstCase {
            rules: format_renew_rules(|index| format!("*:count{index}")),
            format_key: |index| format!("{:0100}:count{}", index, index % 1_000),
            ..create_case("the same, 1,000 suffixes and names of 110 B", create_incr)
        },
        WorstCase {
            name: "`INCR` under `renew`, on 512,000 keys",
            key_count: LARGE_KEY_COUNT,
            ..renew_case
        },
        WorstCase {
            name: "the same, on 512,000 keys, with the 1,000 rules of classes",
            key_count: LARGE_KEY_COUNT,
            ..class_case
        },
    ]
}

pub fn print_table() {
    print_table_header("Traffic | CPU, as a multiple | With empty callbacks", 1);
    for case in list_cases().into_iter().filter(|case| is_row_selected(case.name)) {
        let mut keys: Vec<_> = (0..case.key_count).map(case.format_key).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut keys);
        let module_server = start_server_with_past_violations(&case.rules);
        let noop_server = start_noop_module_server(&module_server);
        let servers = [ServerBuilder::without_module().start(), module_server, noop_server];
        let (keys_per_round_trip, pipeline_depth) = case.batch;
        let create_candidate = |server| Candidate {
            server,
            setup: keys.chunks(1).map(create_set).collect(),
            measured_round_trips: keys
                .chunks(keys_per_round_trip)
                .map(case.create_round_trip)
                .collect(),
        };
        let candidates = servers.iter().map(create_candidate).collect();
        let ratios = compare_candidates(candidates, pipeline_depth).ratios;
        println!("| {} | {:.2} | {:.2} |", case.name, ratios[0], ratios[1]);
    }
}
