//! The module's overhead on built-in commands, on a server where rules have been violated before.

use safestr_testkit::*;

use crate::measure::*;

#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    Get,
    SetEx,
    Incr,
    /// The two writes alternate, to include any cost of switching between them.
    SetExIncr,
    /// The client sets the TTL of a new key in a second command.
    NewIncrExpire,
    NewSetEx,
    /// The rule sets the TTL. The baseline sends `SET` with `EX` instead.
    NewSet,
}

impl Traffic {
    fn get_name(self) -> &'static str {
        match self {
            Self::Get => "GET",
            Self::SetEx => "SET EX",
            Self::Incr => "INCR",
            Self::SetExIncr => "SET EX, INCR",
            Self::NewIncrExpire => "new key: INCR, EXPIRE",
            Self::NewSetEx => "new key: SET EX",
            Self::NewSet => "new key: SET, repaired",
        }
    }

    fn create_candidate<'a>(self, server: &'a Server, keys: &[String]) -> Candidate<'a> {
        let is_counter = matches!(self, Self::Incr | Self::SetExIncr);
        let value = if is_counter { "100000".into() } else { "v".repeat(16) };
        let create_set = |key: &str| RoundTrip::new(&["SET", key, &value, "EX", "5000"], OK_REPLY);
        let create_round_trip = |key: &String| match self {
            Self::Get => RoundTrip::new(&["GET", key], &encode_bulk_string(&value)),
            Self::SetEx | Self::NewSetEx => create_set(key),
            Self::Incr => RoundTrip::new(&["INCR", key], ":100001\r\n"),
            Self::SetExIncr => create_set(key).append_command(&["INCR", key], ":100001\r\n"),
            Self::NewSet => RoundTrip::new(&["SET", key, &value], OK_REPLY),
            Self::NewIncrExpire => RoundTrip::new(&["INCR", key], ":1\r\n")
                .append_command(&["EXPIRE", key, "5000"], ":1\r\n"),
        };
        let setup = match self {
            Self::Get | Self::SetEx | Self::Incr => {
                keys.iter().map(|key| create_set(key)).collect()
            }
            _ => vec![RoundTrip::new(&["FLUSHALL"], OK_REPLY)],
        };
        Candidate {
            server,
            setup,
            measured_round_trips: keys.iter().map(create_round_trip).collect(),
        }
    }

    /// The extra CPU time of each of `servers` over `baseline`.
    fn measure_overhead_percent(
        self,
        baseline: &Server,
        servers: &[Server],
        keys: &[String],
        pipeline_depth: usize,
    ) -> Vec<f64> {
        let baseline_traffic = if self == Self::NewSet { Self::NewSetEx } else { self };
        let mut candidates = vec![baseline_traffic.create_candidate(baseline, keys)];
        candidates.extend(servers.iter().map(|server| self.create_candidate(server, keys)));
        compare_candidates(candidates, pipeline_depth)
            .ratios
            .iter()
            .map(|ratio| (ratio - 1.0) * 100.0)
            .collect()
    }
}

fn format_percentages(values: &[f64], separator: &str) -> String {
    values
        .iter()
        .map(|value| (value.round() as i64).to_string())
        .collect::<Vec<_>>()
        .join(separator)
}

pub fn start_server_with_past_violations(rules: &str) -> Server {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies("SET old:1 1");
    assert!(client.run_args(&["SAFE.POLICY", "LOAD", rules]).matches_pattern("OK"));
    client
        .assert_replies("MULTI\nMSET app0:x:0 1\nSET app1:x:0 1 EX 999999\nPERSIST app1:x:0\nEXEC")
        .wait_until_idle();
    server
}

/// Starts a server with empty callbacks for the events that `server` subscribes to.
pub fn start_noop_module_server(server: &Server) -> Server {
    let event_bits =
        [("generic", 2), ("string", 3), ("evicted", 9), ("new", 14), ("overwritten", 15)];
    let events = server.connect().get_info_field("safestr", "safestr_events").unwrap();
    let get_event_mask =
        |event| 1 << event_bits.iter().find(|(name, _)| *name == event).expect(event).1;
    let (module_path, mask) = (
        build_c_library("benches/speed/noop_module.c"),
        events.split(' ').map(get_event_mask).sum::<u32>(),
    );
    ServerBuilder::without_module()
        .with_config(&format!("loadmodule {} {mask}", module_path.display()))
        .start()
}

pub fn print_table() {
    print_table_header(
        "Keys | Pipeline | SET EX / GET / INCR, % | The same with empty callbacks",
        0,
    );
    for (count, pipeline_depth) in [(20_000, 64), (100_000, 64), (3_000, 1)] {
        if is_row_selected(&format!("{count} | {pipeline_depth}")) {
            // Memory layout changes the result by a few percent, so each run starts new processes.
            let runs = [(); 3].map(|()| {
                let (baseline, module_server) = (
                    ServerBuilder::without_module().start(),
                    start_server_with_past_violations(&format_rules(100, "repair")),
                );
                let (servers, keys) = (
                    [start_noop_module_server(&module_server), module_server],
                    generate_keys(count),
                );
                [Traffic::SetEx, Traffic::Get, Traffic::Incr].map(|traffic| {
                    traffic.measure_overhead_percent(&baseline, &servers, &keys, pipeline_depth)
                })
            });
            let [noop_overhead, module_overhead] = [0, 1].map(|server_index| {
                let get_median_overhead = |traffic: usize| {
                    compute_median(runs.iter().map(|run| run[traffic][server_index]).collect())
                };
                format_percentages(&[0, 1, 2].map(get_median_overhead), " / ")
            });
            println!("| {count} | {pipeline_depth} | {module_overhead} | {noop_overhead} |");
        }
    }
}

/// The overhead for each kind of rule, including commands that create keys.
pub fn print_rules_table() {
    let format_infix_rules =
        |count| format_rules(count, "repair").replace("app", "*p").replace(":*", ":*:*");
    let policies = [
        ("100 prefixes", format_rules(100, "repair")),
        ("10,000", format_rules(10_000, "repair")),
        ("`db`", format_rules(100, "repair").replace(';', " db 0;")),
        ("`renew`", format_rules(100, "repair").replace(';', " renew;")),
        // The deadlines of the traffic fall in the jitter window of this sweep.
        ("after a sweep", format_rules(100, "repair") + "old:* repair ttl 80m sweep"),
        // These match the last digit of a prefix, so they also cover every key.
        ("10 inner words", format_infix_rules(10).replace("*p", "*")),
        ("1,000", format_infix_rules(1_000)),
    ];
    print_table_header(
        &format!("Extra CPU, % | {}", policies.each_ref().map(|(name, _)| *name).join(" | ")),
        1,
    );
    let (baseline, keys) = (ServerBuilder::without_module().start(), generate_keys(50_000));
    let servers = policies.map(|(_, rules)| start_server_with_past_violations(&rules));
    let print_row = |traffic: Traffic, suffix| {
        let name = format!("{}{suffix}", traffic.get_name());
        if is_row_selected(&name) {
            println!(
                "| {name} | {} |",
                format_percentages(
                    &traffic.measure_overhead_percent(&baseline, &servers, &keys, 64),
                    " | "
                )
            );
        }
    };
    use Traffic::*;
    [SetEx, Incr, SetExIncr, NewSetEx, NewIncrExpire, NewSet]
        .into_iter()
        .for_each(|traffic| print_row(traffic, ""));
    let _replicas: Vec<_> = servers
        .iter()
        .chain([&baseline])
        .map(|server| start_replica(server, ServerBuilder::without_module()))
        .collect();
    print_row(NewSet, ", with a replica");
}
