//! Full keyspace scans: their speed, and their effect on another client's latency.

use std::time::{Duration, Instant};

use safestr_testkit::*;

use crate::measure::*;

const LUA_SCAN: &str = "
    local page, persistent_count = redis.call('SCAN', ARGV[1], 'COUNT', 1000), 0
    for _, key in ipairs(page[2]) do
        if redis.call('PTTL', key) == -1 then persistent_count = persistent_count + 1 end
    end
    return {page[1], persistent_count}";

/// Returns the number of keys that had no TTL.
pub type ScanFunction = fn(&mut Client) -> usize;

const READ_ONLY_SCANS: [(&str, ScanFunction); 3] = [
    ("Lua scan", |client| {
        scan_all_pages(
            |cursor| client.run_args(&["EVAL", LUA_SCAN, "0", cursor]),
            |count_reply| count_reply.as_integer() as usize,
        )
    }),
    ("SAFE.SCAN", |client| {
        let fetch_page = |cursor: &str| client.run_args(&["SAFE.SCAN", cursor, "COUNT", "1000"]);
        scan_all_pages(fetch_page, |names| names.get_items().len())
    }),
    ("SAFE.AUDIT", |client| {
        client.run_command("SAFE.AUDIT").get_field("persistent").as_integer() as usize
    }),
];

fn scan_all_pages(
    mut fetch_page: impl FnMut(&str) -> Reply,
    count_keys: fn(&Reply) -> usize,
) -> usize {
    let (mut cursor, mut total_count) = ("0".to_string(), 0);
    loop {
        let reply = fetch_page(&cursor).get_items();
        (cursor, total_count) = (reply[0].to_text(), total_count + count_keys(&reply[1]));
        if cursor == "0" {
            return total_count;
        }
    }
}

/// The 99th percentile of `PING` latency, sampled about every 2 ms until `is_operation_done`.
pub fn measure_p99_ms(client: &mut Client, is_operation_done: impl Fn() -> bool) -> f64 {
    let mut latencies_ms = Vec::new();
    while !is_operation_done() {
        let start_time = Instant::now();
        client.assert_replies("PING => PONG");
        latencies_ms.push(start_time.elapsed().as_secs_f64() * 1e3);
        // Busy-waits, since the wake-up from a sleep would synchronize with the server's timer.
        let next_ping_time = Instant::now() + Duration::from_micros(fastrand::u64(..4_000));
        while Instant::now() < next_ping_time {
            std::hint::spin_loop();
        }
    }
    latencies_ms.sort_by(f64::total_cmp);
    latencies_ms[latencies_ms.len() * 99 / 100]
}

/// Returns keys per second, CPU nanoseconds per key, and another client's p99 in milliseconds.
pub fn measure_scan(server: &Server, key_count: usize, scan: ScanFunction) -> [f64; 3] {
    let (mut client, mut observer) = (server.connect().without_read_timeout(), server.connect());
    let (initial_cpu_seconds, start_time) = (get_cpu_seconds(&mut observer), Instant::now());
    let p99_ms = std::thread::scope(|scope| {
        let scanner = scope.spawn(|| assert_eq!(scan(&mut client), key_count * 9 / 10));
        measure_p99_ms(&mut observer, || scanner.is_finished())
    });
    let keys_per_second = key_count as f64 / start_time.elapsed().as_secs_f64();
    [
        keys_per_second,
        (get_cpu_seconds(&mut observer) - initial_cpu_seconds) * 1e9 / key_count as f64,
        p99_ms,
    ]
}

pub fn print_table() {
    print_table_header("Work | Keys | Keys a second | CPU a key, ns | Another client's p99, ms", 1);
    for key_count in [1_000_000, 10_000_000] {
        if !is_row_selected(&format!("{key_count} keys")) {
            continue;
        }
        let (server, mut client) = Server::start_with_rules("");
        // A tenth of the keys have TTLs, a fifth violate a rule, and the others have no rule.
        client.populate_keys(key_count / 10, "SET app1:% v EX 3000");
        client.assert_replies(&format!("DEBUG POPULATE {} app2", key_count / 5));
        client.assert_replies(&format!("DEBUG POPULATE {} thumb:small", key_count * 7 / 10));
        client.assert_replies(&format!("SAFE.POLICY SET {}", format_rules(100, "repair")));
        sleep_ms(1_000);

        let start_time = Instant::now();
        let idle_p99_ms = measure_p99_ms(&mut client, || start_time.elapsed().as_secs() >= 1);
        println!("| idle | {key_count} | | | {idle_p99_ms:.2} |");
        let print_row = |name: &str, [keys_per_second, cpu_ns, p99_ms]: [f64; 3]| {
            println!("| {name} | {key_count} | {keys_per_second:.0} | {cpu_ns:.0} | {p99_ms:.2} |");
        };
        let rounds = [(); 3]
            .map(|()| READ_ONLY_SCANS.map(|(_, scan)| measure_scan(&server, key_count, scan)));
        for (index, (name, _)) in READ_ONLY_SCANS.into_iter().enumerate() {
            print_row(
                name,
                [0, 1, 2].map(|metric_index| {
                    compute_median(rounds.map(|round| round[index][metric_index]).into())
                }),
            );
        }
    }
}
