//! Sweeps and undos: their speed, the journal's overhead, and their effect on another client's
//! latency. Also the commands that must reindex a full queue.

use std::time::Instant;

use safestr_testkit::*;

use crate::background::measure_scan;
use crate::measure::*;

fn run_sweep(client: &mut Client) -> usize {
    let initial_swept_count = client.get_module_stat("swept");
    client.assert_replies("SAFE.POLICY LOAD \"* repair ttl 1h sweep\"");
    while client.get_module_stat("sweep_running") == 1 {
        sleep_ms(20);
    }
    (client.assert_replies("SAFE.POLICY LOAD \"\"").get_module_stat("swept") - initial_swept_count)
        as usize
}

fn run_undo(client: &mut Client) -> usize {
    client.run_command("SAFE.UNDO *").get_field("restored").as_integer() as usize
}

fn print_sweep_rows(key_count: usize) {
    let shim_path = build_c_library("tests/server/slow_disk.c");
    let slow_disk_builder = ServerBuilder::with_rules("")
        .with_env("LD_PRELOAD", shim_path.to_str().unwrap())
        .with_env("SLOW_DISK_MS", "100");
    let builders = [
        ("sweep, no journal", ServerBuilder::with_rules("journal-size=0")),
        ("sweep", ServerBuilder::with_rules("")),
        ("sweep, slow disk", slow_disk_builder),
    ];
    let mut results: [Vec<[f64; 3]>; 4] = Default::default();
    for _ in 0..if key_count > 1_000_000 { 1 } else { 3 } {
        for (index, (name, builder)) in builders.iter().enumerate() {
            let (server, mut client) = builder.clone().start_and_connect();
            client.send_bulk_commands(0..key_count / 10, "SET app1:% v EX 3000");
            client.assert_replies(&format!("DEBUG POPULATE {} thumb:small", key_count * 9 / 10));
            results[index].push(measure_scan(&server, key_count, run_sweep));
            if *name == "sweep" {
                results[3].push(measure_scan(&server, key_count, run_undo));
            }
        }
    }
    for (name, rounds) in builders.iter().map(|(name, _)| *name).chain(["undo"]).zip(results) {
        let [keys_per_second, cpu_ns, p99_ms] = [0, 1, 2]
            .map(|index| compute_median(rounds.iter().map(|round| round[index]).collect()));
        println!("| {name} | {key_count} | {keys_per_second:.0} | {cpu_ns:.0} | {p99_ms:.2} |");
    }
}

fn print_full_queue_table() {
    print_table_header("With a full queue | Keys | ms", 1);
    for command in ["SWAPDB 0 1", "FLUSHDB ASYNC", "SAFE.POLICY SET k:* repair ttl 1h grace 2h"] {
        let (_server, mut client) = Server::start_with_rules("k:* repair ttl 1h grace 1h");
        client.assert_replies("SELECT 2").send_bulk_commands(0..300_000, "INCR k:%");
        client.assert_replies("SELECT 0").send_bulk_commands(0..900_000, "INCR k:%");
        let (pending_key_count, start_time) = (client.get_module_stat("pending"), Instant::now());
        client.assert_replies(command);
        println!(
            "| {command} | {pending_key_count} | {:.1} |",
            start_time.elapsed().as_secs_f64() * 1e3
        );
    }
}

pub fn print_table() {
    print_table_header("Work | Keys | Keys a second | CPU a key, ns | Another client's p99, ms", 1);
    [1_000_000, 10_000_000]
        .into_iter()
        .filter(|key_count| is_row_selected(&format!("{key_count} keys")))
        .for_each(print_sweep_rows);
    if is_row_selected("full queue") {
        print_full_queue_table();
    }
}
