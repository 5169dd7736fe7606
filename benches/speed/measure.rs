//! Sends prepared commands, checks every reply, and reads the server's CPU time.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Instant;

use safestr_testkit::*;

pub const OK_REPLY: &str = "+OK\r\n";

const GRACE_MS: u64 = 200;

/// The value size and pipeline depth of a measurement.
#[derive(Clone, Copy)]
pub struct Workload {
    pub value_len: usize,
    pub pipeline_depth: usize,
}

/// The encoded request of one operation, and its expected reply.
#[derive(Default)]
pub struct RoundTrip {
    request: Vec<u8>,
    reply: Vec<u8>,
}

/// One side of a comparison.
pub struct Candidate<'a> {
    pub server: &'a Server,
    /// Run before each round, and not timed.
    pub setup: Vec<RoundTrip>,
    pub measured_round_trips: Vec<RoundTrip>,
}

/// Medians over the rounds.
pub struct Comparison {
    pub cpu_ns: f64,
    pub ops_per_second: f64,
    /// The CPU time of each other candidate, divided by that of the first.
    pub ratios: Vec<f64>,
}

impl Workload {
    pub const SMALL_VALUE: Self = Self::new(16, 64);
    pub const ONE_KIB_VALUE: Self = Self::new(1 << 10, 64);
    pub const LARGE_VALUES: [Self; 2] = [Self::new(64 << 10, 16), Self::new(1 << 20, 4)];
    pub const UNPIPELINED_WORKLOADS: [Self; 2] = [Self::new(16, 1), Self::new(1 << 10, 1)];

    const fn new(value_len: usize, pipeline_depth: usize) -> Self {
        Self { value_len, pipeline_depth }
    }

    pub fn generate_keys(self) -> Vec<String> {
        generate_keys(((32 << 20) / self.value_len).min(if self.pipeline_depth == 1 {
            3_000
        } else {
            50_000
        }))
    }

    pub fn format_label(self) -> String {
        let size_label = match self.value_len {
            len if len >= 1 << 20 => format!("{} MB", len >> 20),
            len if len >= 1 << 10 => format!("{} KB", len >> 10),
            len => format!("{len} B"),
        };
        format!("{size_label} | {}", self.pipeline_depth)
    }
}

/// Keys in a fixed random order, spread over the first 100 prefixes of [`format_rules`].
pub fn generate_keys(count: usize) -> Vec<String> {
    let mut keys: Vec<_> =
        (0..count).map(|index| format!("app{}:x:{index}", index % 100)).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    keys
}

pub fn format_rules(count: usize, mode: &str) -> String {
    (0..count)
        .map(|index| format!("app{index}:* {mode} ttl 1h max 1d grace {GRACE_MS}ms; "))
        .collect()
}

/// The columns after the first `text_column_count` are numeric.
pub fn print_table_header(columns: &str, text_column_count: usize) {
    let number_column_count = columns.split('|').count() - text_column_count;
    println!(
        "\n| {columns} |\n|{}{}",
        "---|".repeat(text_column_count),
        "--:|".repeat(number_column_count)
    );
}

pub fn start_replica(primary: &Server, builder: ServerBuilder) -> Server {
    let replica = builder.start();
    replica.replicate_from(primary);
    replica
}

pub fn encode_bulk_string(text: &str) -> String {
    format!("${}\r\n{text}\r\n", text.len())
}

/// `CASE` in the environment, if it is set, lists parts of the rows' names, with `;` between them.
pub fn is_row_selected(row: &str) -> bool {
    std::env::var("CASE").ok().is_none_or(|cases| cases.split(';').any(|case| row.contains(case)))
}

impl RoundTrip {
    pub fn new(args: &[&str], reply: &str) -> Self {
        Self::default().append_command(args, reply)
    }

    pub fn append_command(mut self, args: &[&str], reply: &str) -> Self {
        self.request.extend(redis::Cmd::new().arg(args).get_packed_command());
        self.reply.extend(reply.as_bytes());
        self
    }
}

pub fn get_cpu_seconds(client: &mut Client) -> f64 {
    let info = client.run_command("INFO cpu").to_text();
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    let server_fields = fields.filter(|(name, _)| ["used_cpu_sys", "used_cpu_user"].contains(name));
    server_fields.map(|(_, seconds)| seconds.parse::<f64>().unwrap()).sum()
}

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn merge_into_batches(round_trips: Vec<RoundTrip>, pipeline_depth: usize) -> Vec<RoundTrip> {
    let merge_batch = |batch: &[RoundTrip]| RoundTrip {
        request: batch
            .iter()
            .map(|round_trip| &round_trip.request[..])
            .collect::<Vec<_>>()
            .concat(),
        reply: batch.iter().map(|round_trip| &round_trip.reply[..]).collect::<Vec<_>>().concat(),
    };
    round_trips.chunks(pipeline_depth).map(merge_batch).collect()
}

fn run_batches(socket: &mut TcpStream, batches: &[RoundTrip]) {
    let mut reply = Vec::new();
    for batch in batches {
        socket.write_all(&batch.request).unwrap();
        reply.resize(batch.reply.len(), 0);
        socket.read_exact(&mut reply).unwrap();
        assert!(
            reply == batch.reply,
            "unexpected reply: {}",
            reply[..reply.len().min(200)].escape_ascii()
        );
    }
}

/// A connected candidate, with its batched commands and the results of its rounds.
struct Runner {
    client: Client,
    socket: TcpStream,
    setup: Vec<RoundTrip>,
    measured_round_trips: Vec<RoundTrip>,
    operation_count: usize,
    cpu_ns: Vec<f64>,
    ops_per_second: Vec<f64>,
}

impl Runner {
    fn new(candidate: Candidate, pipeline_depth: usize) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", candidate.server.port)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        Self {
            client: candidate.server.connect(),
            socket,
            operation_count: candidate.measured_round_trips.len(),
            setup: merge_into_batches(candidate.setup, 256),
            measured_round_trips: merge_into_batches(
                candidate.measured_round_trips,
                pipeline_depth,
            ),
            cpu_ns: Vec::new(),
            ops_per_second: Vec::new(),
        }
    }

    fn run_round(&mut self) {
        let client = &mut self.client;
        run_batches(&mut self.socket, &self.setup);
        let (initial_cpu_seconds, start_time) = (get_cpu_seconds(client), Instant::now());
        run_batches(&mut self.socket, &self.measured_round_trips);
        self.ops_per_second.push(self.operation_count as f64 / start_time.elapsed().as_secs_f64());
        let mut final_cpu_seconds = get_cpu_seconds(client);
        // The cost includes repairs after grace. It includes the polling only if keys are pending.
        while client
            .get_info_field("safestr", "safestr_pending")
            .is_some_and(|pending_count| pending_count != "0")
        {
            sleep_ms(GRACE_MS + 30);
            final_cpu_seconds = get_cpu_seconds(client);
        }
        self.cpu_ns
            .push((final_cpu_seconds - initial_cpu_seconds) * 1e9 / self.operation_count as f64);
    }
}

/// Runs the candidates in interleaved rounds, and rotates their order in each round.
pub fn compare_candidates(candidates: Vec<Candidate>, pipeline_depth: usize) -> Comparison {
    let mut runners: Vec<_> =
        candidates.into_iter().map(|candidate| Runner::new(candidate, pipeline_depth)).collect();
    let runner_count = runners.len();
    // Short rounds are noisier, so they are repeated more often.
    let round_count =
        if runners[0].operation_count < 50_000 && pipeline_depth > 1 { 21 } else { 11 };
    for round in 0..round_count {
        (0..runner_count).for_each(|index| runners[(index + round) % runner_count].run_round());
    }
    for runner in &mut runners {
        runner.client.assert_replies("FLUSHALL");
    }
    let (base_runner, other_runners) = runners.split_first().unwrap();
    let compute_ratio = |runner: &Runner| {
        compute_median(
            runner
                .cpu_ns
                .iter()
                .zip(&base_runner.cpu_ns)
                .map(|(cpu_ns, base_cpu_ns)| cpu_ns / base_cpu_ns)
                .collect(),
        )
    };
    Comparison {
        cpu_ns: compute_median(base_runner.cpu_ns.clone()),
        ops_per_second: compute_median(base_runner.ops_per_second.clone()),
        ratios: other_runners.iter().map(compute_ratio).collect(),
    }
}
