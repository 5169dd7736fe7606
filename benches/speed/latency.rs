//! `safestr audit` of a server behind a proxy that delays its replies.

use std::time::Duration;

use safestr_testkit::*;

use crate::audit::*;
use crate::background::measure_p99_ms;
use crate::measure::*;

const KEY_COUNT: usize = 2_000_000;
const ROUND_COUNT: usize = 3;
/// The first is the baseline, which also pays for the proxy.
const LATENCIES_MS: [u64; 3] = [0, 1, 10];

pub fn print_table() {
    print_table_header(
        "Latency, ms | Seconds | Ratio | Tool's CPU | Server's CPU | Memory, MiB \
         | Another client's p99, ms",
        0,
    );
    let (server, mut observer) = ServerBuilder::without_module().start_and_connect();
    let [(_, lua_body), _] = KEYSPACES;
    populate_keyspace(&mut observer, KEY_COUNT, lua_body);
    // Waits for the server's incremental rehashing.
    sleep_ms(3_000);
    let ports = LATENCIES_MS
        .map(|latency_ms| start_delay_proxy(server.port, Duration::from_millis(latency_ms)));
    let mut results = ports.map(|_| (Vec::new(), Vec::new(), Vec::new()));
    for _ in 0..ROUND_COUNT {
        for (port, (runs, server_cpu_seconds, p99_ms)) in ports.iter().zip(&mut results) {
            let initial_cpu_seconds = get_cpu_seconds(&mut observer);
            p99_ms.push(run_concurrently(
                || runs.push(measure_tool(format!("redis://127.0.0.1:{port}"), KEY_COUNT)),
                |is_operation_done| measure_p99_ms(&mut observer, is_operation_done),
            ));
            server_cpu_seconds.push(get_cpu_seconds(&mut observer) - initial_cpu_seconds);
        }
    }
    let baseline_seconds = summarize_runs(&results[0].0).elapsed_seconds;
    for (latency_ms, (runs, server_cpu_seconds, p99_ms)) in LATENCIES_MS.into_iter().zip(results) {
        let ProcessUsage { elapsed_seconds, cpu_seconds, memory_mib } = summarize_runs(&runs);
        println!(
            "| {latency_ms} | {elapsed_seconds:.1} | {:.2} | {cpu_seconds:.1} | {:.1} | {memory_mib:.0} | {:.1} |",
            elapsed_seconds / baseline_seconds,
            compute_median(server_cpu_seconds),
            compute_median(p99_ms)
        );
    }
}
