//! Compares the module's commands with equivalent Lua scripts and with Redis 8.8's native commands.

use safestr_testkit::*;

use crate::measure::*;

const NIL_REPLY: &str = "$-1\r\n";

const CAS_SCRIPT: &str = "
    if redis.call('GET', KEYS[1]) == ARGV[1] then
        return redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
    end";
const SET_IFNE_SCRIPT: &str = "
    if redis.call('GET', KEYS[1]) ~= ARGV[1] then
        return redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
    end";
const EXPIRE_XX_SCRIPT: &str = "
    if redis.call('TTL', KEYS[1]) >= 0 then return redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return 0";
const EXPIRE_NX_SCRIPT: &str = "
    if redis.call('TTL', KEYS[1]) == -1 then return redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return 0";
const CAS_BY_DIGEST_SCRIPT: &str = "
    if redis.sha1hex(redis.call('GET', KEYS[1])) == ARGV[1] then
        return redis.call('SET', KEYS[1], ARGV[2], 'EX', ARGV[3])
    end";
const DELEX_SCRIPT: &str = "
    if redis.call('GET', KEYS[1]) == ARGV[1] then return redis.call('DEL', KEYS[1]) end
    return 0";
const MSETEX_SCRIPT: &str = "
    for n, key in ipairs(KEYS) do redis.call('SET', key, ARGV[n + 1], 'EX', ARGV[1]) end
    return 1";
const BOUNDED_INCREX_SCRIPT: &str = "
    local n = tonumber(redis.call('GET', KEYS[1]) or 0)
    if n >= tonumber(ARGV[1]) then return {n, 0} end
    n = redis.call('INCR', KEYS[1])
    redis.call('EXPIRE', KEYS[1], ARGV[2])
    return {n, 1}";
const INCREX_ENX_SCRIPT: &str = "
    local n = redis.call('INCR', KEYS[1])
    if n == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
    return {n, 1}";
const INCREX_BYFLOAT_SCRIPT: &str = "
    local n = redis.call('INCRBYFLOAT', KEYS[1], ARGV[1])
    redis.call('EXPIRE', KEYS[1], ARGV[2])
    return {n, ARGV[1]}";
const SET_EX_SCRIPT: &str = "return redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])";
const DIGEST_SCRIPT: &str = "return redis.sha1hex(redis.call('GET', KEYS[1]))";

/// In a template, K is the key, OLD its value, NEW another of that length, LONGER one of another
/// length, and XXH and SHA are OLD's digests. `*10` repeats a part for ten keys.
struct CommandCase {
    name: &'static str,
    /// The command template and its reply.
    module_call: (&'static str, &'static str),
    /// The script, its argument template and its reply.
    lua_call: (&'static str, &'static str, &'static str),
    /// The `SET` arguments of each key before a round, or `None` for missing keys.
    initial_value: Option<&'static str>,
    /// No rule covers a key with a non-empty prefix.
    key_prefix: &'static str,
    workloads: Vec<Workload>,
}

fn list_cases() -> Vec<CommandCase> {
    let list_all_workloads = || {
        [
            &[Workload::SMALL_VALUE, Workload::ONE_KIB_VALUE][..],
            &Workload::LARGE_VALUES,
            &Workload::UNPIPELINED_WORKLOADS,
        ]
        .concat()
    };
    let list_small_workloads =
        || vec![Workload::SMALL_VALUE, Workload::ONE_KIB_VALUE, Workload::UNPIPELINED_WORKLOADS[0]];
    let create_case = |name, module_call, lua_call, workloads| CommandCase {
        name,
        module_call,
        lua_call,
        initial_value: Some("OLD EX 3000"),
        key_prefix: "",
        workloads,
    };
    let cas_call = (CAS_SCRIPT, "1 K OLD NEW 3000", OK_REPLY);
    let create_counter_case = |name, module_call, lua_call| CommandCase {
        initial_value: Some("5 EX 3000"),
        ..create_case(
            name,
            module_call,
            lua_call,
            vec![Workload::SMALL_VALUE, Workload::UNPIPELINED_WORKLOADS[0]],
        )
    };
    let counter_reply = "*2\r\n:6\r\n:1\r\n";
    let float_reply = "*2\r\n$4\r\n6.25\r\n$4\r\n1.25\r\n";
    let create_msetex_case = |name| {
        let lua_call = (MSETEX_SCRIPT, "10 K*10 3000 NEW*10", ":1\r\n");
        create_case(
            name,
            ("MSETEX 10 K,NEW*10 EX 3000", ":1\r\n"),
            lua_call,
            list_small_workloads(),
        )
    };
    vec![
        create_case(
            "SET IFEQ",
            ("SET K NEW IFEQ OLD EX 3000", OK_REPLY),
            cas_call,
            list_all_workloads(),
        ),
        create_case(
            "SET IFEQ, new length",
            ("SET K LONGER IFEQ OLD EX 3000", OK_REPLY),
            (CAS_SCRIPT, "1 K OLD LONGER 3000", OK_REPLY),
            list_all_workloads(),
        ),
        create_case(
            "SET IFEQ, fails",
            ("SET K NEW IFEQ NEW EX 3000", NIL_REPLY),
            (CAS_SCRIPT, "1 K NEW NEW 3000", NIL_REPLY),
            list_all_workloads(),
        ),
        create_case(
            "SET IFDEQ",
            ("SET K NEW IFDEQ XXH EX 3000", OK_REPLY),
            (CAS_BY_DIGEST_SCRIPT, "1 K SHA NEW 3000", OK_REPLY),
            list_all_workloads(),
        ),
        create_case(
            "SET IFDEQ, new length",
            ("SET K LONGER IFDEQ XXH EX 3000", OK_REPLY),
            (CAS_BY_DIGEST_SCRIPT, "1 K SHA LONGER 3000", OK_REPLY),
            list_small_workloads(),
        ),
        create_case(
            "SET IFNE, new length",
            ("SET K LONGER IFNE NEW EX 3000", OK_REPLY),
            (SET_IFNE_SCRIPT, "1 K NEW LONGER 3000", OK_REPLY),
            list_small_workloads(),
        ),
        // The values differ in length, so the old value is not read.
        create_case(
            "SET IFNE itself, new length",
            ("SET K LONGER IFNE LONGER EX 3000", OK_REPLY),
            (SET_IFNE_SCRIPT, "1 K LONGER LONGER 3000", OK_REPLY),
            list_small_workloads(),
        ),
        create_case(
            "SAFE.SET IFEQ",
            ("SAFE.SET K NEW IFEQ OLD EX 3000", OK_REPLY),
            cas_call,
            list_small_workloads(),
        ),
        create_case(
            "SAFE.SET, the rule's TTL",
            ("SAFE.SET K NEW", OK_REPLY),
            (SET_EX_SCRIPT, "1 K NEW 3600", OK_REPLY),
            list_small_workloads(),
        ),
        create_case(
            "DELEX IFEQ",
            ("DELEX K IFEQ OLD", ":1\r\n"),
            (DELEX_SCRIPT, "1 K OLD", ":1\r\n"),
            list_all_workloads(),
        ),
        create_msetex_case("MSETEX of 10"),
        CommandCase { initial_value: None, ..create_msetex_case("MSETEX of 10, new keys") },
        create_counter_case(
            "INCREX UBOUND EX",
            ("INCREX K UBOUND 9 EX 3000", counter_reply),
            (BOUNDED_INCREX_SCRIPT, "1 K 9 3000", counter_reply),
        ),
        create_counter_case(
            "INCREX EX ENX",
            ("INCREX K EX 3000 ENX", counter_reply),
            (INCREX_ENX_SCRIPT, "1 K 3000", counter_reply),
        ),
        create_counter_case(
            "INCREX BYFLOAT EX",
            ("INCREX K BYFLOAT 1.25 EX 3000", float_reply),
            (INCREX_BYFLOAT_SCRIPT, "1 K 1.25 3000", float_reply),
        ),
        create_counter_case(
            "EXPIRE XX",
            ("EXPIRE K 4000 XX", ":1\r\n"),
            (EXPIRE_XX_SCRIPT, "1 K 4000", ":1\r\n"),
        ),
        // A covered key could be repaired before the measured command reaches it.
        CommandCase {
            initial_value: Some("5"),
            key_prefix: "free:",
            ..create_counter_case(
                "EXPIRE NX",
                ("EXPIRE K 4000 NX", ":1\r\n"),
                (EXPIRE_NX_SCRIPT, "1 K 4000", ":1\r\n"),
            )
        },
        create_counter_case(
            "EXPIRE NX, fails",
            ("EXPIRE K 4000 NX", ":0\r\n"),
            (EXPIRE_NX_SCRIPT, "1 K 4000", ":0\r\n"),
        ),
        create_case(
            "DIGEST",
            ("DIGEST K", "XXH"),
            (DIGEST_SCRIPT, "1 K", "SHA"),
            list_all_workloads(),
        ),
        // The other cases read more data than the CPU caches hold.
        create_case(
            "DIGEST of one key",
            ("DIGEST app0:x:0", "XXH"),
            (DIGEST_SCRIPT, "1 app0:x:0", "SHA"),
            Workload::LARGE_VALUES.into(),
        ),
    ]
}

struct Placeholders {
    entries: Vec<(&'static str, String)>,
}

impl Placeholders {
    fn new(client: &mut Client, len: usize) -> Self {
        let old_value = "o".repeat(len);
        client.run_args(&["SET", "old", &old_value]);
        let xxh3_digest = client.run_command("DIGEST old").to_text();
        let sha1_digest = client.run_args(&["EVAL", DIGEST_SCRIPT, "1", "old"]).to_text();
        let create_value = |len: usize| "o".repeat(len - 1) + "n";
        Self {
            entries: vec![
                ("NEW", create_value(len)),
                ("LONGER", create_value(len + len / 8)),
                ("OLD", old_value),
                ("XXH", xxh3_digest),
                ("SHA", sha1_digest),
            ],
        }
    }

    fn get_value(&self, name: &str) -> Option<&str> {
        self.entries.iter().find(|(entry_name, _)| *entry_name == name).map(|(_, value)| &**value)
    }

    fn create_round_trips(&self, keys: &[String], template: &str, reply: &str) -> Vec<RoundTrip> {
        let reply = self.get_value(reply).map_or(reply.into(), encode_bulk_string);
        let create_round_trip = |keys: &[String]| {
            let mut args = Vec::new();
            for template_token in template.split(' ') {
                let (tokens, keys) = template_token
                    .strip_suffix("*10")
                    .map_or((template_token, &keys[..1]), |tokens| (tokens, keys));
                for (key, token) in
                    keys.iter().flat_map(|key| tokens.split(',').map(move |token| (key, token)))
                {
                    args.push(if token == "K" {
                        key
                    } else {
                        self.get_value(token).unwrap_or(token)
                    });
                }
            }
            RoundTrip::new(&args, &reply)
        };
        keys.chunks_exact(if template.contains("*10") { 10 } else { 1 })
            .map(create_round_trip)
            .collect()
    }
}

pub fn print_table() {
    let reference_builder = ServerBuilder::for_reference_server();
    let module_server = ServerBuilder::with_rules(&format_rules(100, "repair")).start();
    let (baseline, reference_server) =
        (ServerBuilder::without_module().start(), reference_builder.clone().start());
    let peer_columns = "Lua | 8.8's own";
    print_table_header(
        &format!("Command | Value | Pipeline | CPU, ns | Per second | {peer_columns}"),
        2,
    );
    let print_row = |case: &CommandCase, workload: Workload, suffix: &str| {
        let name = format!("{}{suffix} | {}", case.name, workload.format_label());
        if !is_row_selected(&name) {
            return;
        }
        let placeholders = Placeholders::new(&mut module_server.connect(), workload.value_len);
        let keys: Vec<_> = workload
            .generate_keys()
            .iter()
            .map(|key| format!("{}{key}", case.key_prefix))
            .collect();
        let create_candidate = |server, template: &str, reply| Candidate {
            server,
            setup: match case.initial_value {
                Some(value) => {
                    placeholders.create_round_trips(&keys, &format!("SET K {value}"), OK_REPLY)
                }
                None => vec![RoundTrip::new(&["FLUSHALL"], OK_REPLY)],
            },
            measured_round_trips: placeholders.create_round_trips(&keys, template, reply),
        };
        let create_lua_candidate = |server| {
            let sha1_digest =
                Server::connect(server).run_args(&["SCRIPT", "LOAD", case.lua_call.0]).to_text();
            create_candidate(
                server,
                &format!("EVALSHA {sha1_digest} {}", case.lua_call.1),
                case.lua_call.2,
            )
        };
        let (module_call, reply) = case.module_call;
        let candidates = vec![
            create_candidate(&module_server, module_call, reply),
            create_lua_candidate(&baseline),
            create_candidate(&reference_server, module_call.trim_start_matches("SAFE."), reply),
        ];
        let Comparison { cpu_ns, ops_per_second, ratios } =
            compare_candidates(candidates, workload.pipeline_depth);
        let ratios: String = ratios.iter().map(|ratio| format!(" {ratio:.2}x |")).collect();
        println!("| {name} | {cpu_ns:.0} | {ops_per_second:.0} |{ratios}");
    };
    let cases = list_cases();
    cases
        .iter()
        .for_each(|case| case.workloads.iter().for_each(|&workload| print_row(case, workload, "")));

    if !is_row_selected("with a replica") {
        return;
    }
    let pairs = [
        (&module_server, ServerBuilder::without_module()),
        (&baseline, ServerBuilder::without_module()),
        (&reference_server, reference_builder),
    ];
    let _replicas = pairs.map(|(primary, builder)| start_replica(primary, builder));
    for case in cases.iter().filter(|case| !case.name.starts_with("DIGEST")) {
        print_row(case, Workload::SMALL_VALUE, ", with a replica");
    }
    print_row(&cases[0], Workload::ONE_KIB_VALUE, ", with a replica");
}
