//! `SAFE.AUDIT` and `safestr audit` against `redis-cli --memkeys`, and the memory that they take.

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Instant;

use safestr_testkit::*;

use crate::background::measure_p99_ms;
use crate::measure::*;

/// Lua that writes the key number `n`, for which `id` is a digest.
pub const KEYSPACES: [(&str, &str); 2] = [
    (
        "mixed",
        "if n % 10 < 3 then redis.call('SET', 't:' .. n % 200 .. ':sess:' .. id:sub(1, 32), 'v', 'EX', 9000)
        elseif n % 10 < 5 then redis.call('SET', 't:' .. n % 200 .. ':sess:' .. id:sub(1, 32), 'v')
        elseif n % 10 < 6 then redis.call('HSET', 'user:' .. n .. ':profile', 'f', 'v')
        elseif n % 100000 == 9 then redis.call('SET', 't:' .. n .. ':invoice_seq', n)
        else redis.call('SET', 'thumb:' .. n, 'v') end",
    ),
    (
        "unique words",
        "local word = id:gsub('%d', function(digit) return string.char(103 + digit) end)
        redis.call('SET', word:sub(1, 4 + n % 5) .. ':' .. word:sub(10, 16) .. '_' .. word:sub(20, 24 + n % 7), 'v')",
    ),
];

pub fn populate_keyspace(client: &mut Client, key_count: usize, lua_body: &str) {
    let script = format!(
        "for n = tonumber(ARGV[1]), ARGV[1] + 99999 do local id = redis.sha1hex(n) {lua_body} end"
    );
    for first_index in (0..key_count).step_by(100_000) {
        assert!(!client.run_args(&["EVAL", &script, "0", &first_index.to_string()]).is_error());
    }
}

/// Runs `task` on another thread, and passes `monitor` a function that returns whether it is done.
pub fn run_concurrently<T>(
    task: impl FnOnce() + Send,
    monitor: impl FnOnce(&dyn Fn() -> bool) -> T,
) -> T {
    std::thread::scope(|scope| {
        let worker = scope.spawn(task);
        monitor(&|| worker.is_finished())
    })
}

fn measure_seconds(task: impl FnOnce()) -> f64 {
    let start_time = Instant::now();
    task();
    start_time.elapsed().as_secs_f64()
}

/// The cost of one run of a program.
pub struct ProcessUsage {
    pub elapsed_seconds: f64,
    pub cpu_seconds: f64,
    /// The highest sampled peak.
    pub memory_mib: f64,
}

/// Returns the CPU time of all child processes that have been waited for.
pub fn get_child_cpu_seconds() -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let process_stat = std::fs::read_to_string("/proc/self/stat").unwrap();
    // `cutime` and `cstime` are the 14th and 15th fields after the program's name.
    let fields = process_stat.rsplit_once(") ").unwrap().1.split(' ').skip(13).take(2);
    fields.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

/// Runs `command` until it exits, and asserts that its output contains `expected`.
pub fn measure_process(command: &mut Command, expected: &str) -> ProcessUsage {
    let (initial_cpu_seconds, start_time) = (get_child_cpu_seconds(), Instant::now());
    let child = command.stdout(Stdio::piped()).spawn();
    let child = child.unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (process_id, mut elapsed_seconds) = (child.id(), 0.0);
    let wait_for_exit = || {
        let output = child.wait_with_output().unwrap();
        elapsed_seconds = start_time.elapsed().as_secs_f64();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(expected), "{text}");
    };
    let memory_mib = run_concurrently(wait_for_exit, |is_operation_done| {
        let mut peak_mib = 0.0;
        while !is_operation_done() {
            peak_mib = get_peak_memory_bytes(process_id)
                .map_or(peak_mib, |bytes| bytes as f64 / f64::from(1 << 20));
            sleep_ms(10);
        }
        peak_mib
    });
    let cpu_seconds = get_child_cpu_seconds() - initial_cpu_seconds;
    ProcessUsage { elapsed_seconds, cpu_seconds, memory_mib }
}

/// Runs `safestr audit` on a URL or a file that has `key_count` keys.
pub fn measure_tool(source: impl AsRef<OsStr>, key_count: usize) -> ProcessUsage {
    let mut command = Command::new(get_target_directory().join("release/safestr"));
    command.arg("audit").arg(source).arg("--json");
    measure_process(&mut command, &format!("\"keys\": {key_count},"))
}

/// Returns the median time, the median CPU time and the highest memory of `runs`.
pub fn summarize_runs(runs: &[ProcessUsage]) -> ProcessUsage {
    ProcessUsage {
        elapsed_seconds: compute_median(runs.iter().map(|run| run.elapsed_seconds).collect()),
        cpu_seconds: compute_median(runs.iter().map(|run| run.cpu_seconds).collect()),
        memory_mib: runs.iter().map(|run| run.memory_mib).fold(0.0, f64::max),
    }
}

fn print_rows(keyspace_name: &str, key_count: usize, lua_body: &str) {
    let (server, mut observer) = Server::start_with_rules("");
    populate_keyspace(&mut observer, key_count, lua_body);
    // Waits for the server's incremental rehashing.
    sleep_ms(3_000);
    let memkeys_seconds = measure_process(
        Command::new(get_redis_cli_path()).args(["-p", &server.port.to_string(), "--memkeys"]),
        &format!("Sampled {key_count} keys"),
    )
    .elapsed_seconds;
    let start_time = Instant::now();
    let idle_p99_ms = measure_p99_ms(&mut observer, || start_time.elapsed().as_secs() >= 2);
    println!(
        "| {keyspace_name} | {key_count} | --memkeys | {memkeys_seconds:.1} | | idle: {idle_p99_ms:.2} | |"
    );
    let print_row = |method: &str, elapsed_seconds: f64, p99_ms: f64, memory_mib: f64| {
        let speedup = memkeys_seconds / elapsed_seconds;
        println!(
            "| {keyspace_name} | {key_count} | {method} | {elapsed_seconds:.1} | {speedup:.1}x | {p99_ms:.2} | {memory_mib:.1} |"
        );
    };

    for command in ["SAFE.AUDIT", "SAFE.AUDIT RULES \"t:* repair ttl 1h; *a:* audit\""] {
        let run_audit = || {
            assert_eq!(
                server
                    .connect()
                    .without_read_timeout()
                    .run_command(command)
                    .get_field("keys")
                    .as_integer(),
                key_count as i64
            )
        };
        let (initial_memory_bytes, mut peak_bytes, mut elapsed_seconds) =
            (observer.get_module_stat("memory"), 0, 0.0);
        let busy_p99_ms = std::thread::scope(|scope| {
            let worker = scope.spawn(|| elapsed_seconds = measure_seconds(run_audit));
            let mut ping_client = server.connect();
            let latency_probe =
                scope.spawn(move || measure_p99_ms(&mut ping_client, || worker.is_finished()));
            while !latency_probe.is_finished() {
                peak_bytes =
                    peak_bytes.max(observer.get_module_stat("memory") - initial_memory_bytes);
                sleep_ms(20);
            }
            latency_probe.join().unwrap()
        });
        print_row(
            command.split(" \"").next().unwrap(),
            elapsed_seconds,
            busy_p99_ms,
            peak_bytes as f64 / f64::from(1 << 20),
        );
    }

    let (url, mut usage) = (server.get_url(), None);
    let busy_p99_ms = run_concurrently(
        || usage = Some(measure_tool(url, key_count)),
        |is_operation_done| measure_p99_ms(&mut observer, is_operation_done),
    );
    let ProcessUsage { elapsed_seconds, memory_mib, .. } = usage.unwrap();
    print_row("safestr audit", elapsed_seconds, busy_p99_ms, memory_mib);
}

pub fn print_table() {
    print_table_header(
        "Names | Keys | Audit | Seconds | Gain | Another client's p99, ms | Memory, MiB",
        3,
    );
    for key_count in [1_000_000, 10_000_000] {
        for (keyspace_name, lua_body) in KEYSPACES {
            if is_row_selected(&format!("{key_count} keys, {keyspace_name}")) {
                print_rows(keyspace_name, key_count, lua_body);
            }
        }
    }
}
