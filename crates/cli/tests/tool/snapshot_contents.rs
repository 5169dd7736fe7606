//! The report on a snapshot, against the report on the server that wrote it.

use safestr_testkit::*;
use serde_json::Value as Json;

use crate::harness::*;
use crate::sweeper::Sweeper;

const MAX_RELATIVE_SIZE_ERROR: f64 = 0.15;

/// Lua that fills the key `k`, which is number `n` of its shape. `text(len)` is incompressible.
const SHAPE_SCRIPTS: [(&str, &str); 19] = [
    ("counter", "call('INCRBY', k, n * 987654321987)"),
    ("token", "call('SET', k, text(8 + n * 3))"),
    ("session", "call('SET', k, text(300)) if n > 1 then call('EXPIRE', k, 1800) end"),
    ("page", "call('SET', k, string.rep('compressible', 50 * n))"),
    ("recent", "for i = 1, 3 * n do call('RPUSH', k, text(12)) end"),
    ("history", "for i = 1, 40 * n do call('RPUSH', k, string.rep('x', 70) .. i) end"),
    ("members", "for i = 1, 9 * n do call('SADD', k, i * 1000) end"),
    ("tags", "for i = 1, n do call('SADD', k, text(10)) end"),
    ("urls", "for i = 1, 20 * n do call('SADD', k, text(70)) end"),
    ("top", "for i = 1, n do call('ZADD', k, i / 3, text(10)) end"),
    ("scores", "for i = 1, 130 + 9 * n do call('ZADD', k, i, text(14)) end"),
    ("profile", "for i = 1, n do call('HSET', k, 'field' .. i, text(20)) end"),
    ("document", "for i = 1, 9 * n do call('HSET', k, 'field' .. i, text(150)) end"),
    ("events", "for i = 1, 40 * n do call('XADD', k, i * 700 .. '-0', 'f', text(20)) end"),
    (
        "tasks",
        "for i = 1, 20 * n do call('XADD', k, i * 90 .. '-0', 'f', i) end
        call('XGROUP', 'CREATE', k, 'group', 0)
        for i = 1, 2 do call('XREADGROUP', 'GROUP', 'group', i, 'COUNT', 6 * n, 'STREAMS', k, '>') end",
    ),
    // A server that lacks the commands of these shapes has no such keys, or no field TTLs in them.
    (
        "devices",
        "for i = 1, n do call('HSET', k, i, text(n * 8)) end
        if n > 2 then pcall('HEXPIRE', k, 999, 'FIELDS', 2, 1, 2) end
        if n % 3 == 0 then pcall('HPERSIST', k, 'FIELDS', 2, 1, 2) end",
    ),
    ("cells", "for i = 1, 9 * n do pcall('ARSET', k, i * n ^ 5, text(i % 30), i, 1.5) end"),
    ("vectors", "for i = 1, 3 * n do pcall('VADD', k, 'VALUES', 3, i, n, 1, text(9)) end"),
    ("object", "call('SAVED.SET', k)"),
];

fn populate_shapes(client: &mut Client) {
    for (name, lua_body) in SHAPE_SCRIPTS {
        let script = format!(
            "redis.replicate_commands()
            local call, pcall, counter = redis.call, redis.pcall, 0
            local function text(len)
                local digits = ''
                repeat counter = counter + 1 digits = digits .. redis.sha1hex(counter) until #digits > len
                return 'x' .. digits:sub(2, len)
            end
            for n = 1, 12 do local k = '{name}:' .. (1000 + n) {lua_body} end"
        );
        let reply = client.run_args(&["EVAL", &script, "0"]);
        assert!(!reply.is_error(), "{name}: {reply}");
    }
}

/// Asserts that the reports differ only in what depends on time, and in sizes by at most 15%.
#[track_caller]
fn assert_reports_match(snapshot: &Json, live_report: &Json) {
    for field in ["keys", "persistent", "ttl-histogram"] {
        assert_eq!(snapshot[field], live_report[field], "{field}");
    }
    for list_name in ["unruled", "expiring"] {
        let shapes = snapshot[list_name].as_array().unwrap();
        assert_eq!(shapes.len(), live_report[list_name].as_array().unwrap().len());
        for expected in live_report[list_name].as_array().unwrap() {
            let fields =
                ["pattern", "db", "types", "keys", "persistent", "advice", "evidence", "rule"];
            let is_expected_shape =
                |shape: &&Json| fields.iter().all(|field| shape[field] == expected[field]);
            let shape = shapes.iter().find(is_expected_shape);
            let shape = shape.unwrap_or_else(|| panic!("no {expected} in {snapshot:#}"));
            for field in ["bytes", "expiring-bytes"] {
                let [bytes, live_bytes] =
                    [shape, expected].map(|shape| shape[field].as_f64().unwrap());
                let is_size_close =
                    (bytes - live_bytes).abs() <= MAX_RELATIVE_SIZE_ERROR * live_bytes;
                assert!(
                    is_size_close,
                    "{field} of {}: {bytes}, live {live_bytes}",
                    shape["pattern"]
                );
            }
        }
    }
}

#[test]
fn report_on_every_type_matches_the_live_report() {
    let module_path = build_c_library("crates/cli/tests/tool/snapshot_module.c");
    let (server, mut client) = ServerBuilder::without_module()
        .with_config(&format!("loadmodule {}", module_path.display()))
        .start_and_connect();
    populate_shapes(&mut client);
    client.assert_replies("SELECT 7").populate_keys(20, &format!("SET {}:% v", "long".repeat(20)));
    if get_server_version().redis_version >= (7, 0) {
        client.assert_replies(
            r##"FUNCTION LOAD "#!lua name=library\nredis.register_function('f', function() end)""##,
        );
    }
    let live_report = run_json_audit(&server.get_url(), &[]);
    for (policy, compression) in [("allkeys-lru", "yes"), ("allkeys-lfu", "no")] {
        client.assert_replies(&format!(
            "CONFIG SET maxmemory-policy {policy}\nCONFIG SET rdbcompression {compression}"
        ));
        let report = run_json_audit(&save_snapshot(&server), &[]);
        assert_reports_match(&report, &live_report);
        assert!(get_notes(&report).contains("Only a module knows"));
        assert_eq!(get_notes(&report).contains("no idle times"), policy == "allkeys-lfu");
    }

    for (name, command) in [("history", "LLEN"), ("profile", "HLEN"), ("events", "XLEN")] {
        let report = run_json_audit(&save_snapshot(&server), &["--match", &format!("{name}:*")]);
        let key = &report["largest"][0];
        let length = server.connect().run_args(&[command, key["key"].as_str().unwrap()]);
        assert_eq!(key["length"], length.as_integer());
    }
}

#[test]
fn idle_times_are_used_unless_they_may_be_of_a_shared_integer() {
    let (server, mut client) = ServerBuilder::without_module()
        .with_config("maxmemory-policy volatile-lru\nmaxmemory 1gb")
        .start_and_connect();
    let mut restore_keys = |prefix: &str, value: &str, get_idle_seconds: fn(u32) -> u32| {
        for id in 10..19 {
            let script = "redis.call('SET', KEYS[1], ARGV[1])
                local payload = redis.call('DUMP', KEYS[1])
                return redis.call('RESTORE', KEYS[1], 0, payload, 'REPLACE', 'IDLETIME', ARGV[2])";
            let (name, idle_seconds) = (format!("{prefix}:{id}"), get_idle_seconds(id).to_string());
            assert!(
                !client.run_args(&["EVAL", script, "1", &name, value, &idle_seconds]).is_error()
            );
        }
    };
    let get_idle_hours = |pattern| {
        let report = run_json_audit(&save_snapshot(&server), &[]);
        find_unruled_shape(&report, pattern)["idle"].as_u64().map(|seconds| seconds / 3_600)
    };
    restore_keys("thumb", "text", |_| 91_800);
    assert_eq!(get_idle_hours("thumb:*"), Some(25));

    restore_keys("hits", "5", |_| 91_800);
    let version = get_server_version();
    let shares_integers = version.redis_version < (8, 2) && version.valkey_version < Some((8, 1));
    assert_eq!(get_idle_hours("hits:*"), (!shares_integers).then_some(25));
    restore_keys("hits", "5", |id| 91_800 + id * 60);
    assert_eq!(get_idle_hours("hits:*"), Some(25));
}

#[test]
fn long_idle_time_is_evidence_unless_the_snapshot_may_be_of_a_replica() {
    let create_builder = || {
        ServerBuilder::without_module()
            .with_config("maxmemory-policy allkeys-lru\nrepl-diskless-sync no")
    };
    let (primary, mut client) = create_builder().start_and_connect();
    let payload = client.assert_replies("SET k value").run_command("DUMP k").to_bytes();
    client.assert_replies("DEL k");
    for index in 0..40 {
        for (prefix, idle_seconds) in [("cache", "4000000"), ("tmp", "100")] {
            let name = format!("{prefix}:{index}");
            let options = [&payload, &b"IDLETIME"[..], idle_seconds.as_bytes()];
            client.run_args(&[[b"RESTORE", name.as_bytes(), b"0"], options].concat());
        }
    }
    let [report, live_report] =
        [save_snapshot(&primary), primary.get_url()].map(|source| run_json_audit(&source, &[]));
    assert_reports_match(&report, &live_report);
    assert_eq!(find_unruled_shape(&report, "cache:*")["advice"], "leak");
    for (pattern, bucket) in [("cache:*", ">=30d"), ("tmp:*", "<1h")] {
        assert_eq!(find_unruled_shape(&report, pattern)["idle-histogram"][bucket], 40);
    }

    let replica = create_builder().start();
    replica.replicate_from(&primary);
    client.populate_keys(40, "GET cache:%").assert_replies("SET marker v\nWAIT 1 30000 => 1");
    let report = run_json_audit(&save_snapshot(&replica), &[]);
    let shape = find_unruled_shape(&report, "cache:*");
    assert_eq!(shape["idle-histogram"][">=30d"], 40);
    assert_eq!(shape["advice"], "unknown");
    assert!(get_notes(&report).contains("may be a replica's"));
}

#[test]
fn key_that_is_only_read_under_an_lrm_policy_does_not_count_as_unused() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let reply = client.run_command("CONFIG SET maxmemory-policy allkeys-lrm");
    assert_eq!(reply.is_error(), get_server_version().redis_version < (8, 6), "{reply}");
    let payload = client.assert_replies("SET k value").run_command("DUMP k").to_bytes();
    for index in 0..40 {
        let name = format!("cache:{index}");
        client.run_args(&[b"RESTORE", name.as_bytes(), b"0", &payload, b"IDLETIME", b"4000000"]);
    }
    client.populate_keys(40, "GET cache:%");
    let idle_seconds = client.run_command("OBJECT IDLETIME cache:7").as_integer();
    assert_eq!(idle_seconds >= 4_000_000, !reply.is_error());
    for source in [server.get_url(), save_snapshot(&server)] {
        let report = run_json_audit(&source, &[]);
        assert_eq!(find_unruled_shape(&report, "cache:*")["advice"], "unknown");
    }
    let sweeper = Sweeper::new("cache:* repair ttl 1h sweep");
    if reply.is_error() {
        assert_eq!(sweeper.sweep_keys(&server.get_url(), "--min-idle 7d"), 0);
    } else {
        sweeper.run_sweep(&server.get_url(), "--yes --min-idle 7d").assert_error("allkeys-lrm");
    }
    client.assert_replies("TTL cache:7 => -1");
}

#[test]
fn cluster_snapshots_merge_into_one_report_that_notes_a_missing_shard() {
    let nodes = start_cluster([(); 3].map(|()| ServerBuilder::without_module()), 3);
    let mut clients = nodes.each_ref().map(Server::connect);
    for client in &mut clients {
        // Each node redirects the commands for the slots of the others.
        client.send_bulk_commands(0..600, "SET sess:% v EX 1800");
        client.send_bulk_commands(600..900, "SET sess:% v");
    }
    let [first_path, second_path, third_path] = &nodes.each_ref().map(save_snapshot);
    let report = run_json_audit(first_path, &[second_path, third_path]);
    assert_reports_match(&report, &run_json_audit(&nodes[0].get_url(), &[]));
    assert!(!get_notes(&report).contains("partial"));
    let get_used_memory = |report: &Json| report["server"]["used-memory"].as_u64().unwrap();
    let shard_reports = [first_path, second_path, third_path].map(|path| run_json_audit(path, &[]));
    assert_eq!(get_used_memory(&report), shard_reports.iter().map(get_used_memory).sum::<u64>());
    for (other_paths, slots) in [(&[][..], "54… to 16383"), (&[&**third_path], "54… to 109…")]
    {
        let notes = get_notes(&run_json_audit(first_path, other_paths));
        assert!(
            matches_pattern(&notes, &format!("…is partial: slots {slots} have no…")),
            "{notes}"
        );
    }

    let earlier_file = TextFile::new(std::fs::read(first_path).unwrap());
    let audit_snapshot_and_server =
        || create_cli_command(&["audit", first_path, second_path, earlier_file.path()]).run();
    audit_snapshot_and_server()
        .assert_error("are not different shards: they have many keys in common");

    // Only these servers record cluster mode, which shows a shard however few its keys are.
    if get_server_version().redis_version >= (7, 4) || get_server_version().valkey_version.is_some()
    {
        clients[0].assert_replies("FLUSHALL\nSET {sess:2}:other v\nSAVE");
        assert!(
            get_notes(&run_json_audit(first_path, &[]))
                .contains("partial if the cluster has other")
        );
        audit_snapshot_and_server().assert_error("both have keys in slot");
    }
}
