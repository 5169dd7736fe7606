//! `safestr sweep` and `safestr undo` against the scripts that they replace, with no module.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use safestr_testkit::*;

use crate::audit::{get_child_cpu_seconds, run_concurrently};
use crate::background::measure_p99_ms;
use crate::measure::*;

/// Keys a second, server CPU a key in µs, client CPU a key in µs, another client's p99 in ms, and
/// the peak memory in MiB.
type MeasurementRow = [f64; 5];

/// A sweep is measured from its first line of output, which ends its preview. Its client CPU and
/// its memory include the preview.
fn measure_command(server: &Server, key_count: usize, mut command: Command) -> MeasurementRow {
    let (mut observer, initial_client_cpu_seconds) = (server.connect(), get_child_cpu_seconds());
    let mut child = command.stdout(Stdio::piped()).spawn().expect("run make bench");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    if command.get_args().next() == Some("sweep".as_ref()) {
        lines.next().unwrap().unwrap();
    }
    let (initial_cpu_seconds, start_time) = (get_cpu_seconds(&mut observer), Instant::now());
    let (process_id, peak_bytes) = (child.id(), std::cell::Cell::new(0));
    let wait_for_exit = || assert!(child.wait().unwrap().success());
    let p99_ms = run_concurrently(wait_for_exit, |is_operation_done| {
        measure_p99_ms(&mut observer, || {
            peak_bytes.set(get_peak_memory_bytes(process_id).unwrap_or(peak_bytes.get()));
            is_operation_done()
        })
    });
    let to_microseconds_per_key = |seconds: f64| seconds * 1e6 / key_count as f64;
    [
        key_count as f64 / start_time.elapsed().as_secs_f64(),
        to_microseconds_per_key(get_cpu_seconds(&mut observer) - initial_cpu_seconds),
        to_microseconds_per_key(get_child_cpu_seconds() - initial_client_cpu_seconds),
        p99_ms,
        peak_bytes.get() as f64 / f64::from(1 << 20),
    ]
}

fn create_command(program: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program.as_ref());
    command.args(arguments);
    command
}

/// Returns the commands that give every key a TTL or take it away, by name.
fn create_commands(server: &Server, method: &str, directory: &Path) -> Vec<(String, Command)> {
    let port = server.port.to_string();
    let create_tool_commands = |suffix: &str, url: String| {
        let rules_path = directory.join("ttl.rules");
        std::fs::write(&rules_path, "thumb:* repair ttl 1h sweep").unwrap();
        let sweep = ["sweep", rules_path.to_str().unwrap(), &url, "--yes"];
        let commands = [&sweep[..], &["undo", &url, "--match", "*", "--yes"]].map(|arguments| {
            let mut command =
                create_command(get_target_directory().join("release/safestr"), arguments);
            command.env("XDG_STATE_HOME", directory);
            (format!("safestr {}{suffix}", arguments[0]), command)
        });
        commands.into()
    };
    match method {
        "safestr" => create_tool_commands("", server.get_url()),
        "no scripts" => {
            server.connect_as_user("sweeper", "~* +@all -@scripting");
            create_tool_commands(
                ", no scripts",
                format!("redis://sweeper:secret@{}", server.get_address()),
            )
        }
        "redis-py" => {
            let python_path = get_target_directory().join("bench-venv/bin/python");
            let script_path = get_project_path("benches/speed/sweep_peer.py");
            vec![(
                method.into(),
                create_command(python_path, &[script_path.to_str().unwrap(), &port]),
            )]
        }
        _ => {
            // Older releases of redis-cli scan ten keys at a time.
            let reference_path = std::env::var("SAFESTR_REFERENCE").unwrap();
            let cli = format!(
                "'{}' -p {port}",
                Path::new(&reference_path).with_file_name("redis-cli").display()
            );
            let pipeline =
                format!("{cli} --scan --count 1000 | sed 's/.*/EXPIRE & 3600/' | {cli} --pipe");
            vec![(method.into(), create_command("sh", &["-c", &pipeline]))]
        }
    }
}

fn print_rows(key_count: usize) {
    let mut results = Vec::<(String, Vec<MeasurementRow>)>::new();
    let methods = ["redis-py", "redis-cli --pipe", "safestr", "no scripts"];
    let methods =
        methods.iter().filter(|method| is_row_selected(&format!("{key_count} keys, {method}")));
    for _ in 0..if key_count > 1_000_000 { 1 } else { 3 } {
        for method in methods.clone() {
            let server = ServerBuilder::without_module().start();
            let mut client = server.connect().without_read_timeout();
            client.assert_replies(&format!("DEBUG POPULATE {key_count} thumb"));
            // /tmp may be in memory, where a sync costs nothing.
            let directory = tempfile::tempdir_in(get_target_directory()).unwrap();
            let commands = create_commands(&server, method, directory.path());
            for ((name, command), expected_count) in commands.into_iter().zip([0, key_count]) {
                let row = measure_command(&server, key_count, command);
                assert_eq!(client.count_persistent_keys(), expected_count as i64, "{name}");
                match results.iter_mut().find(|(other_name, _)| *other_name == name) {
                    Some((_, rows)) => rows.push(row),
                    None => results.push((name, vec![row])),
                }
            }
        }
    }
    for (name, rows) in results {
        let [speed_cell, server_cpu_cell, client_cpu_cell, p99_ms, memory_cell] =
            std::array::from_fn(|index| {
                compute_median(rows.iter().map(|row| row[index]).collect())
            });
        println!(
            "| {name} | {key_count} | {speed_cell:.0} | {server_cpu_cell:.1} | {client_cpu_cell:.1} | {p99_ms:.1} | {memory_cell:.0} |"
        );
    }
}

pub fn print_table() {
    print_table_header(
        "Method | Keys | Keys a second | Server CPU a key, µs | Client CPU a key, µs | Another client's p99, ms | Memory, MiB",
        1,
    );
    [1_000_000, 10_000_000].into_iter().for_each(print_rows);
}
