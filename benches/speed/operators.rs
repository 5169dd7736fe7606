//! The CPU time per call of commands without a Lua or native equivalent, with 100 and 10,000 rules.

use safestr_testkit::*;

use crate::measure::*;

/// A name, the commands of one call with their replies, and how many calls to pipeline.
type CallCase = (&'static str, &'static [(&'static str, &'static str)], usize);

const CALL_CASES: &[CallCase] = &[
    ("SET, refused", &[("SET app7:1 v", "-TTLPOLICY…")], 64),
    ("STR.INSPECT of 16 B", &[("STR.INSPECT app7:small", "[…\"length\", 16,…")], 64),
    ("STR.INSPECT of 1 MB", &[("STR.INSPECT app7:large", "[…\"length\", 1048576,…")], 64),
    ("SAFE.LOG", &[("SAFE.LOG", "[[\"count\"…")], 64),
    ("INFO safestr", &[("INFO safestr", "…safestr_rules…")], 64),
    (
        "SAFE.POLICY DEL, then SET",
        &[("SAFE.POLICY DEL app9:*", "1"), ("SAFE.POLICY SET app9:* audit", "OK")],
        8,
    ),
    ("SAFE.POLICY LIST", &[("SAFE.POLICY LIST", "[[\"pattern\"…")], 1),
    ("SAFE.POLICY LOAD", &[("SAFE.POLICY LOAD \"RULES\"", "OK")], 1),
];

pub fn print_table() {
    print_table_header("Call | 100 rules, µs of CPU | 10,000 rules", 1);
    let mut servers = [100, 10_000].map(|rule_count| {
        let ((server, mut client), policy_text) =
            (Server::start_with_rules(""), format_rules(rule_count, "reject"));
        client.assert_replies(&format!(
            "SAFE.POLICY LOAD \"{policy_text}\"\nSET app7:1 v => -TTLPOLICY…"
        ));
        for (key, len) in [("small", 16), ("large", 1 << 20)] {
            client.assert_replies(&format!("SET app7:{key} {} EX 3000", "v".repeat(len)));
        }
        (server, client, policy_text)
    });
    for &(name, call, pipeline_depth) in
        CALL_CASES.iter().filter(|(name, ..)| is_row_selected(name))
    {
        let cpu_micros = servers.each_mut().map(|(_, client, policy_text)| {
            let round_trips = call.repeat(pipeline_depth);
            let parse_command = |(parse_command, _): &(&str, &str)| {
                split_args(&parse_command.replace("RULES", policy_text))
            };
            let batch: Vec<_> = round_trips.iter().map(parse_command).collect();
            let mut run_round = || {
                let initial_cpu_seconds = get_cpu_seconds(client);
                for _ in 0..pipeline_depth.max(4) {
                    for (reply, (_, expected)) in
                        client.run_pipeline(&batch).iter().zip(&round_trips)
                    {
                        assert!(reply.matches_pattern(expected), "{name}: {reply}");
                    }
                }
                (get_cpu_seconds(client) - initial_cpu_seconds) * 1e6
                    / (pipeline_depth * pipeline_depth.max(4)) as f64
            };
            compute_median((0..7).map(|_| run_round()).collect())
        });
        println!("| {name} | {:.1} | {:.1} |", cpu_micros[0], cpu_micros[1]);
    }
}
