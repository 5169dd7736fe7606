//! `audit` on an RDB file: its forms, its time, its refusals, and `--redis-server`.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;

use flate2::{Compression, write::GzEncoder};
use safestr_testkit::*;
use tempfile::TempDir;

use crate::harness::*;

const CHECKSUM_LEN: usize = 8;

fn create_snapshot(add_keys: impl FnOnce(&mut Client)) -> Vec<u8> {
    let (server, mut client) =
        start_with_sample_keys(ServerBuilder::without_module().with_config("databases 100"));
    add_keys(&mut client);
    fs::read(save_snapshot(&server)).unwrap()
}

fn compress_bytes(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Overwrites the bytes after `prefix`, and removes the checksum.
fn overwrite_after_prefix(contents: &mut [u8], prefix: &[u8], bytes: &[u8]) {
    let offset = contents.windows(prefix.len()).position(|window| window == prefix).unwrap();
    contents[offset + prefix.len()..][..bytes.len()].copy_from_slice(bytes);
    contents.last_chunk_mut::<CHECKSUM_LEN>().unwrap().fill(0);
}

/// Calls `inspect_process` during the audit. Asserts that the file is unchanged and that no temporary
/// file remains.
fn audit_snapshot(
    contents: &[u8],
    options: &[&str],
    inspect_process: impl FnOnce(&CliProcess, &TempDir),
) -> CliOutput {
    let (file, temporary_directory) = (TextFile::new(contents), TempDir::new().unwrap());
    let process = create_cli_command(&[&["audit", file.path(), "--json"], options].concat())
        .with_env("TMPDIR", temporary_directory.path())
        .start();
    inspect_process(&process, &temporary_directory);
    let output = process.wait_for_exit();
    assert!(fs::read(file.path()).unwrap() == contents, "the snapshot has changed");
    assert_eq!(fs::read_dir(temporary_directory.path()).unwrap().count(), 0);
    output
}

fn run_snapshot_audit(contents: &[u8]) -> CliOutput {
    audit_snapshot(contents, &[], |_, _| {})
}

fn run_audit_with_server(contents: &[u8], options: &[&str]) -> CliOutput {
    let server_path = get_server_path();
    let server_options = ["--redis-server", server_path.to_str().unwrap()];
    audit_snapshot(contents, &[&server_options, options].concat(), |_, _| {})
}

fn run_piped_audit(contents: &[u8]) -> CliOutput {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let process = create_cli_command(&["audit", "-", "--json"]).with_stdin(reader).start();
    // The tool may refuse the input before its end.
    _ = writer.write_all(contents);
    drop(writer);
    process.wait_for_exit()
}

#[test]
fn file_and_pipe_reports_are_equal_with_or_without_gzip() {
    let contents =
        create_snapshot(|client| _ = client.assert_replies("SELECT 99\nSET elsewhere v"));
    let file = TextFile::new(&contents);
    let command = create_cli_command(&["audit", file.path(), "--json"]);
    let report = command.with_env("PATH", "").run().parse_json();
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT + 1, SAMPLE_PERSISTENT_COUNT + 1]);
    assert_eq!(report["largest"][0]["length"], 1_000);
    assert!(find_unruled_shape(&report, "sess:*")["idle"].is_null());
    assert!(!get_notes(&report).contains("partial"));

    // Concatenated gzip members are one stream, as parallel compressors write it.
    let compressed_contents = [&contents[..99], &contents[99..]].map(compress_bytes).concat();
    for output in [
        run_snapshot_audit(&compressed_contents),
        run_piped_audit(&contents),
        run_piped_audit(&compressed_contents),
    ] {
        assert_eq!(output.parse_json(), report);
    }
    assert_eq!(get_key_counts(&run_json_audit(file.path(), &["--db", "99"])), [1, 1]);
    let rules = TextFile::new("user:* audit type hash");
    assert_eq!(run_json_audit(file.path(), &["--rules", rules.path()])["rules"][0]["no-ttl"], 200);
}

#[test]
fn ttls_are_relative_to_the_snapshot_time() {
    const SNAPSHOT_UNIX_SECONDS: i32 = 1_700_000_000;
    const PLACEHOLDER_MS: i64 = 4_102_444_800_000;
    let mut contents = create_snapshot(|client| {
        client.assert_replies("FLUSHALL").populate_keys(5, "SET cache:1% v");
        for index in 0..40 {
            let deadline = PLACEHOLDER_MS + index;
            client.assert_replies(&format!("SET cache:2{index} v PXAT {deadline}"));
        }
    });
    overwrite_after_prefix(&mut contents, b"ctime\xc2", &SNAPSHOT_UNIX_SECONDS.to_le_bytes());
    for index in 0..40 {
        // The first key had expired. The others got 7 days within the second of the snapshot.
        let ttl_ms = if index == 0 { 0 } else { 7 * 86_400_000 + 900 };
        let deadline = i64::from(SNAPSHOT_UNIX_SECONDS) * 1_000 + ttl_ms;
        let placeholder = (PLACEHOLDER_MS + index).to_le_bytes();
        let offset = contents.windows(8).position(|window| window == placeholder).unwrap();
        contents[offset..][..8].copy_from_slice(&deadline.to_le_bytes());
    }
    for output in [run_snapshot_audit(&contents), run_audit_with_server(&contents, &[])] {
        let report = output.parse_json();
        assert_eq!(get_key_counts(&report), [44, 5]);
        let rule = find_unruled_shape(&report, "cache:*")["rule"].to_string();
        assert!(rule.contains("ttl 7d"), "{rule}");
        let expected_notes = "…2023-11-14T22:13:20Z. Keys that had expired…: 1.…no checksum…";
        assert!(matches_pattern(&get_notes(&report), expected_notes), "{}", get_notes(&report));
    }
}

#[test]
fn report_options_work_on_snapshots() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    let create_dated_snapshot = |unix_seconds: i32| {
        let mut contents = fs::read(save_snapshot(&server)).unwrap();
        overwrite_after_prefix(&mut contents, b"ctime\xc2", &unix_seconds.to_le_bytes());
        contents
    };
    let now_seconds = client.run_command("TIME").get_items()[0].to_text().parse().unwrap();
    let baseline = run_snapshot_audit(&create_dated_snapshot(now_seconds - 43_200)).parse_json();
    let get_bytes = |value: &serde_json::Value| value.as_u64().unwrap();
    assert_eq!(
        get_bytes(&baseline["server"]["used-memory"]),
        get_bytes(&baseline["server"]["other-bytes"])
            + get_bytes(&baseline["persistent-bytes"])
            + get_bytes(&baseline["expiring-bytes"])
    );
    assert!(baseline["server"]["maxmemory-policy"].is_null());

    client.populate_keys(50, "SET export:% v");
    let (contents, directory) = (create_dated_snapshot(now_seconds), TempDir::new().unwrap());
    let baseline_file = TextFile::new(baseline.to_string());
    let rules_path = directory.path().join("ttl.rules");
    let options = ["--baseline", baseline_file.path(), "--top", "1", "--emit-rules"];
    let options = [&options[..], &[rules_path.to_str().unwrap()]].concat();
    let report = audit_snapshot(&contents, &options, |_, _| {}).parse_json();
    assert_eq!(report["baseline"]["persistent-per-day"], 100);
    assert_eq!(report["unruled"].as_array().unwrap().len(), 1);
    assert!(fs::read_to_string(&rules_path).unwrap().contains("\nsess:* audit"));
    audit_snapshot(&contents, &["--fail-on", "leak"], |_, _| {}).assert_output(
        1,
        "…",
        "safestr: --fail-on leak…",
    );
}

#[test]
fn audit_fails_on_a_corrupt_snapshot() {
    let contents = create_snapshot(|client| _ = client.assert_replies("SET marker value"));
    let edit_contents = |prefix: &[u8], bytes: &[u8]| {
        let mut contents = contents.clone();
        overwrite_after_prefix(&mut contents, prefix, bytes);
        contents
    };
    let mut wrong_checksum_contents = edit_contents(b"marker\x05", b"V");
    *wrong_checksum_contents.last_mut().unwrap() = 1;
    let mut unknown_type = contents.clone();
    unknown_type.insert(9, 99);
    let compressed_contents = compress_bytes(&contents);
    for (damaged_contents, cause) in [
        (&contents[..contents.len() / 2], "it is truncated"),
        (&contents[..contents.len() - 1], "it is truncated"),
        (&compressed_contents[..compressed_contents.len() / 2], "it is truncated"),
        (&compressed_contents[..compressed_contents.len() - 1], "it is truncated"),
        (&wrong_checksum_contents, "its checksum is"),
        (&edit_contents(b"marker", b"\x81\x7f"), "exceeds the limit"),
        (&unknown_type, "unknown type 99 at offset 9"),
        (&edit_contents(&contents[..7], b"99"), "too new"),
        (b"session:* repair ttl 1h", "not an RDB file"),
        (b"", "it is empty"),
    ] {
        run_snapshot_audit(damaged_contents).assert_error(cause);
        run_piped_audit(damaged_contents)
            .assert_error(&format!("cannot read standard input: …{cause}"));
    }
    let [valid_file, empty_file] = [&contents[..], b""].map(TextFile::new);
    for (arguments, cause) in [
        ([valid_file.path(), empty_file.path()], empty_file.path()),
        ([valid_file.path(), valid_file.path()], "not different shards"),
        ([valid_file.path(), "no-such.rdb"], "no-such.rdb: it is neither"),
        ([valid_file.path(), "unix:///no-such.sock"], "either one URL or only snapshot files"),
        (["-", "-"], "only one of the files"),
    ] {
        create_cli_command(&["audit", arguments[0], arguments[1]]).run().assert_error(cause);
    }
}

#[test]
fn large_snapshot_is_spooled_to_an_unnamed_file() {
    let prefix = "secret".repeat(500);
    let contents =
        create_snapshot(|client| _ = client.populate_keys(1_500, &format!("SET {prefix}:% v")));
    let (reader, mut writer) = std::io::pipe().unwrap();
    let directory = TempDir::new().unwrap();
    let command = create_cli_command(&["audit", "-"]).with_env("TMPDIR", directory.path());
    let process = command.with_stdin(reader).start();
    // The pipe stays open, so the tool waits for its end until the signal.
    writer.write_all(&contents).unwrap();
    wait_until("the tool has a file in TMPDIR", || {
        process.list_open_files().iter().any(|path| path.starts_with(directory.path()))
    });
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
    process.send_signal("TERM");
    process.wait_for_exit().assert_output(130, "", "safestr: interrupted…");

    let file = TextFile::new(contents);
    let command = create_cli_command(&["audit", file.path()]).with_env("TMPDIR", "/no-such-path");
    command.run().assert_error("cannot write a temporary file in /no-such-path");
}

#[test]
fn redis_server_option_measures_the_sizes() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 5\nSET elsewhere v");
    let contents = fs::read(save_snapshot(&server)).unwrap();
    let report = run_audit_with_server(&contents, &[]).parse_json();
    // Loading changes some sizes, so the reference is a server that has also loaded the file.
    client.assert_replies("DEBUG RELOAD");
    let live_report = run_json_audit(&server.get_url(), &[]);
    for field in ["keys", "persistent-bytes", "expiring-bytes"] {
        assert_eq!(report[field], live_report[field], "{field}");
    }
    assert!(!get_notes(&report).contains("estimates"));
}

#[test]
fn snapshot_that_a_server_cannot_load_gives_a_specific_error() {
    let contents =
        create_snapshot(|client| _ = client.assert_replies("DEBUG POPULATE 2000 large 20000"));
    run_audit_with_server(&contents, &["--max-memory", "20"])
        .assert_error("more than the 20.0 MiB");
    // The refusal precedes the reading, which would find that this file is truncated.
    run_audit_with_server(&compress_bytes(&contents[..999]), &[])
        .assert_error("an uncompressed file");
    audit_snapshot(&contents, &["--redis-server", "no-such-server"], |_, _| {})
        .assert_error("cannot run no-such-server");
}

#[test]
fn sigterm_stops_the_temporary_server() {
    // Under this setting, the server takes minutes to load the sample keys.
    let script_directory = TempDir::new().unwrap();
    let script_path = script_directory.path().join("slow-server");
    let script =
        format!("#!/bin/sh\nexec {} \"$@\" --key-load-delay 100000\n", get_server_path().display());
    // A child process writes the script, since a descriptor that another test's fork inherits from
    // this process would make it fail with ETXTBSY.
    let source = TextFile::new(script);
    let mut install = std::process::Command::new("install");
    assert!(install.arg(source.path()).arg(&script_path).status().unwrap().success());

    let mut socket = None;
    let options = ["--redis-server", script_path.to_str().unwrap(), "--timeout", "1"];
    let output = audit_snapshot(&create_snapshot(|_| {}), &options, |process, directory| {
        wait_until("the server listens", || {
            let entry = fs::read_dir(directory.path()).unwrap().next();
            let path = entry.map(|entry| entry.unwrap().path().join("socket"));
            socket = path.and_then(|path| UnixStream::connect(path).ok());
            socket.is_some()
        });
        process.send_signal("TERM");
    });
    output.assert_output(130, "", "safestr: interrupted…");
    assert!(socket.unwrap().write_all(b"PING\r\n").is_err());
}

#[test]
fn every_part_of_an_aof_is_refused() {
    for has_preamble in ["yes", "no"] {
        let config =
            format!("appendonly yes\nappendfsync always\naof-use-rdb-preamble {has_preamble}");
        let (server, mut client) =
            ServerBuilder::without_module().with_config(&config).start_and_connect();
        client.populate_keys(100, "SET early:% v").assert_replies("BGREWRITEAOF");
        wait_until("the rewrite ends", || client.get_info_number("aof_rewrite_in_progress") == 0);
        client.populate_keys(900, "SET late:% v");

        let mut paths = vec![server.get_file_path("appendonly.aof")];
        if get_server_version().redis_version >= (7, 0) {
            let directory = server.get_file_path("appendonlydir");
            create_cli_command(&["audit", directory.to_str().unwrap()])
                .run()
                .assert_error("append-only file");
            paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
            assert!(paths.len() >= 3, "{paths:?}");
        }
        // The copies have random names, so the tool must detect them by their contents.
        for path in paths {
            run_snapshot_audit(&fs::read(path).unwrap()).assert_error("append-only file…BGSAVE");
        }
    }
}

#[test]
fn aof_base_file_is_refused_by_its_name() {
    let directory = TempDir::new().unwrap();
    let contents = create_snapshot(|_| {});
    for name in ["appendonly.aof.2.base.rdb", "appendonly.aof.2.base.rdb.gz"] {
        let path = directory.path().join(name);
        fs::write(&path, &contents).unwrap();
        create_cli_command(&["audit", path.to_str().unwrap()])
            .run()
            .assert_error("append-only file");
    }
}

#[test]
fn bytes_after_the_end_of_a_snapshot_are_refused() {
    for has_checksum in ["yes", "no"] {
        let config = format!("rdbchecksum {has_checksum}\nrdbcompression no");
        let (server, mut client) =
            ServerBuilder::without_module().with_config(&config).start_and_connect();
        // The value spans several of the reader's buffers, and holds what resembles the end of an RDB.
        client.assert_replies(
            r#"SETRANGE bitmap 1500000 "\xff\x00\x00\x00\x00\x00\x00\x00\x00\xff""#,
        );
        client.assert_replies(r#"SET marker "\xfa\x08aof-base\xc0\x01""#).assert_replies("SAVE");
        let contents = fs::read(server.get_file_path("dump.rdb")).unwrap();
        assert_eq!(get_key_counts(&run_snapshot_audit(&contents).parse_json()), [2, 2]);
        for suffix in [&b"*2\r\n$3\r\nDEL\r\n$6\r\nbitmap\r\n"[..], &contents, b"\0"] {
            run_snapshot_audit(&[&contents, suffix].concat()).assert_error("bytes after the end");
        }
    }
}

#[test]
fn snapshot_streamed_by_redis_cli_is_read() {
    let (server, _client) = start_with_sample_keys(
        ServerBuilder::without_module().with_config("repl-diskless-sync yes"),
    );
    let mut command = std::process::Command::new(get_redis_cli_path());
    let output = command.args(["-p", &server.port.to_string(), "--rdb", "-"]).output().unwrap();
    assert_eq!(
        get_key_counts(&run_snapshot_audit(&output.stdout).parse_json()),
        [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]
    );
}
