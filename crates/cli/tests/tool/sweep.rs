//! Which keys `sweep` changes, on servers that allow different commands.

use std::fs::{self, File};

use safestr_testkit::*;

use crate::sweeper::*;

/// The ACL rules that select each method of the tool.
const WRITE_METHOD_ACL_RULES: [&str; 2] = ["", "-@scripting"];

#[test]
fn cli_sweep_matches_the_module_sweep_and_undo_reverts_it() {
    const RULES: &str = "k:* repair ttl 1h max 1d type string,set sweep; k:safe:* exempt
        k:new:* repair ttl 1h; j:* reject ttl 2h type any db 3 sweep";
    const SETUP_COMMANDS: &str = "SET k:1 v\nSADD k:set v\nHSET k:hash f v\nSET k:own v EX 900\nSET k:long v EXAT 4000000000
        SET k:safe:1 v\nSET k:new:1 v\nSET j:1 v\nSET \"k:\\xff \\n\" v\nSELECT 3\nRPUSH j:1 v\nSET k:1 v\nSELECT 0";
    let assert_keys_swept = |client: &mut Client| {
        client.assert_replies(
            "TTL k:hash => -1\nTTL k:safe:1 => -1\nTTL k:new:1 => -1\nTTL j:1 => -1
            TTL k:own => ~900\nTTL k:long => ~86400",
        );
        for (db, key, rule_ttl) in [
            (3, "j:1", 7_200),
            (3, "k:1", 3_600),
            (0, "k:1", 3_600),
            (0, "k:set", 3_600),
            (0, "\"k:\\xff \\n\"", 3_600),
        ] {
            let ttl =
                client.assert_replies(&format!("SELECT {db}")).run_command(&format!("TTL {key}"));
            let jitter_range = rule_ttl - client.get_dataset_age_seconds()..=rule_ttl * 11 / 10;
            assert!(jitter_range.contains(&ttl.as_integer()), "{key}: {ttl}");
        }
    };
    let (_module_server, mut module_client) = Server::start_with_rules("");
    module_client.assert_replies(SETUP_COMMANDS).run_args(&["SAFE.POLICY", "LOAD", RULES]);
    assert_keys_swept(module_client.wait_until_idle());

    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let get_deadline_ms = |client: &mut Client| {
        let script = "local t = redis.call('TIME') return t[1] * 1000 + t[2] / 1000 + redis.call('PTTL', 'k:long')";
        client.run_args(&["EVAL", script, "0"]).as_integer()
    };
    let initial_digest = client.assert_replies(SETUP_COMMANDS).run_command("DEBUG DIGEST");
    for acl_rules in WRITE_METHOD_ACL_RULES {
        let (sweeper, url) = (Sweeper::new(RULES), create_sweep_user(&server, acl_rules));
        assert_eq!(sweeper.sweep_keys(&url, "--dry-run"), 6);
        assert_eq!(client.run_command("DEBUG DIGEST"), initial_digest);
        assert_eq!([sweeper.sweep_keys(&url, ""), sweeper.sweep_keys(&url, "")], [6, 0]);
        assert_keys_swept(&mut client);

        assert_eq!(sweeper.undo_keys(&url, "--dry-run"), 6);
        assert_eq!(sweeper.undo_keys(&url, "--match k:* --db 3"), 1);
        assert_eq!(client.count_persistent_keys(), 4);
        assert_eq!([sweeper.undo_keys(&url, ""), sweeper.undo_keys(&url, "")], [5, 0]);
        assert_eq!(client.run_command("DEBUG DIGEST"), initial_digest);
        assert!(get_deadline_ms(&mut client).abs_diff(4_000_000_000_000) < 1_000);
    }
    assert_eq!(Sweeper::new(RULES).sweep_keys(&format!("{}/3", server.get_url()), ""), 2);
    client.assert_replies("TTL k:1 => -1");
}

#[test]
fn sweep_preserves_a_concurrent_write() {
    for acl_rules in WRITE_METHOD_ACL_RULES {
        let (server, mut client) = start_leaking_server(3);
        client.assert_replies("SET k:long v EX 900000\nSET k:longer v EX 900000");
        let (sweeper, url) =
            (Sweeper::new("k:* repair ttl 1h max 1d sweep"), create_sweep_user(&server, acl_rules));
        let writes = "EXPIRE k:0 500\nEXPIRE k:longer 800000";
        // Without scripts, a key without a TTL gets `PEXPIREAT … NX`, which checks no type.
        let type_change = if acl_rules.is_empty() { "\nDEL k:1\nRPUSH k:1 v" } else { "\nDEL k:1" };
        let proxy_url = start_interleaving_proxy(&server, &url, writes.to_string() + type_change);
        assert_eq!(sweeper.sweep_keys(&proxy_url, ""), 2);
        client.assert_replies("TTL k:0 => ~500\nTTL k:longer => ~800000\nTTL k:long => ~86400");
        assert!(client.run_command("TTL k:1").as_integer() < 0);

        let proxy_url = start_interleaving_proxy(&server, &url, "EXPIRE k:2 700".into());
        assert_eq!(sweeper.undo_keys(&proxy_url, ""), 1);
        client.assert_replies("TTL k:2 => ~700\nTTL k:long => ~900000\nTTL k:0 => ~500");
    }
}

/// Returns the URL of a proxy that runs `writes` just before it first forwards a command that
/// changes or watches a key `k:…`.
fn start_interleaving_proxy(server: &Server, url: &str, writes: String) -> String {
    let pending_writes = std::sync::Mutex::new(Some((server.connect(), writes)));
    let port = crate::proxy::start_observing_proxy(server.port, move |request| {
        let is_change_request =
            ["EVALSHA", "WATCH", "PEXPIREAT"].iter().any(|name| request.contains(name));
        if let Some((mut client, writes)) = pending_writes
            .lock()
            .unwrap()
            .take_if(|_| is_change_request && request.contains("\nk:"))
        {
            client.assert_replies(&writes);
        }
    });
    url.replace(&server.get_address(), &format!("127.0.0.1:{port}"))
}

#[test]
fn sweep_warns_before_the_first_change_if_undo_would_not_work() {
    let (server, mut client) = start_leaking_server(10);
    let (sweeper, url) =
        (Sweeper::new(RULES), create_sweep_user(&server, "-@scripting -@transaction"));
    if get_server_version().redis_version < (7, 0) {
        sweeper
            .run_sweep(&url, "--yes")
            .assert_error("a sweep needs either SCRIPT LOAD and EVALSHA, or WATCH");
    } else {
        let warning =
            "safestr: …undo would not work for this user, since it needs either SCRIPT LOAD…";
        sweeper.run_sweep(&url, "--dry-run").assert_output(0, "…Would change 10 keys.", warning);
        sweeper.run_sweep(&url, "--yes").assert_output(0, "…Changed 10 keys.…", warning);
        sweeper.assert_incomplete_undo(&url, "", 0, "an undo needs either SCRIPT LOAD");
        assert_eq!(sweeper.undo_keys(&server.get_url(), ""), 10);
    }
    let url = create_sweep_user(&server, "-persist");
    sweeper.run_sweep(&url, "").assert_output(2, "…", "…it needs PERSIST\n…add --yes");
    let url = create_sweep_user(&server, "-pexpireat");
    sweeper.run_sweep(&url, "--yes").assert_error("a sweep needs PEXPIREAT");
    assert_eq!(client.count_persistent_keys(), 10);
}

#[test]
fn min_idle_skips_recently_used_keys_and_preserves_idle_times() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let mut restore_key = |name: &str, value: &str, idle_seconds: &str| {
        let dump =
            client.assert_replies(&format!("SET tmp {value}")).run_command("DUMP tmp").to_bytes();
        let args = [b"RESTORE", name.as_bytes(), b"0", &dump, b"IDLETIME", idle_seconds.as_bytes()];
        assert!(!client.run_args(&args).is_error());
    };
    restore_key("k:old", "v", "900000");
    restore_key("k:used", "v", "3000");
    let (sweeper, url) = (Sweeper::new("k:* repair ttl 1h renew sweep"), server.get_url());
    sweeper.run_sweep(&url, "--yes").assert_error("says renew, but nothing would renew its keys");
    assert_eq!(sweeper.sweep_keys(&url, "--min-idle 7d --max-changes 1 --backup $DIR/backup"), 1);
    client.assert_replies("TTL k:used => -1");
    assert_eq!(sweeper.undo_keys(&url, ""), 1);
    let mut get_idle_seconds =
        |key| client.run_command(&format!("OBJECT IDLETIME {key}")).as_integer();
    assert!(get_idle_seconds("k:used") >= 3_000);
    // Older servers have no CLIENT NO-TOUCH.
    assert_eq!(get_idle_seconds("k:old") >= 900_000, get_server_version().redis_version >= (7, 2));

    client.assert_replies("CONFIG SET maxmemory-policy allkeys-lfu");
    sweeper.run_sweep(&url, "--yes --min-idle 1s").assert_error("--min-idle needs idle times");
    client.assert_replies("CONFIG SET maxmemory-policy noeviction");
    let url = create_sweep_user(&server, "-object");
    sweeper.run_sweep(&url, "--yes --min-idle 1s").assert_output(
        2,
        "…",
        "…nothing was changed: …OBJECT IDLETIME…",
    );
}

#[test]
fn sweep_skips_a_hash_with_a_field_ttl() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.populate_keys(700, "HSET k:large f% v").populate_keys(700, "HSET k:plain f% v");
    let has_field_ttls = get_server_version().has_field_ttls();
    if has_field_ttls {
        client.assert_replies("HEXPIRE k:large 9000 FIELDS 1 f7");
    }
    let changed_count =
        Sweeper::new("k:* repair ttl 1h type hash sweep").sweep_keys(&server.get_url(), "");
    assert_eq!(changed_count, if has_field_ttls { 1 } else { 2 });
    assert_eq!(client.run_command("TTL k:large").as_integer() == -1, has_field_ttls);
}

#[test]
fn sweep_and_undo_prompt_on_a_terminal_and_fail_without_one() {
    let (server, mut client) = start_leaking_server(300);
    let (mut sweeper, url) = (Sweeper::new(RULES), server.get_url());
    let expected_error = "safestr: nothing was changed: there is no terminal for the confirmation prompt, so add --yes";
    sweeper.run_sweep(&url, "").assert_output(
        2,
        "The rules reach 300 keys…k:*…300…unknown",
        expected_error,
    );

    let answer_prompt = |sweeper: &mut Sweeper, command_line: &str, answer: &str| {
        // `script` gives the tool a terminal, and copies its standard input there.
        sweeper.wrapper =
            vec!["sh", "-c", r#"set -f; TERM=xterm exec script -qec "set -f; $0 $*" /dev/null"#];
        fs::write(sweeper.get_path("answer"), answer).unwrap();
        let stdin = File::open(sweeper.get_path("answer")).unwrap();
        let output = sweeper.create_command(command_line).with_stdin(stdin).run();
        sweeper.wrapper.clear();
        output
    };
    let sweep = format!("sweep $DIR/ttl.rules {url}");
    answer_prompt(&mut sweeper, &sweep, "\n").assert_output(
        2,
        "…With --backup FILE…Set the TTL of 300 keys? [y/N]…nothing was changed",
        "",
    );
    assert_eq!((client.count_persistent_keys(), sweeper.list_journal_files().len()), (300, 0));
    answer_prompt(&mut sweeper, &format!("{sweep} --backup $DIR/backup"), "Y\n").assert_output(
        0,
        "…[y/N]…Sweeping …Changed 300 keys.…",
        "",
    );

    sweeper.run_undo(&url, "").assert_output(2, "", expected_error);
    assert_eq!(client.count_persistent_keys(), 0);
    answer_prompt(&mut sweeper, &format!("undo {url} --match k:* --backup $DIR/backup"), "yes\n")
        .assert_output(
            0,
            "…values of the sweep's time…deleted comes back too…300 keys…[y/N]…Restored 300 keys…",
            "",
        );
}

#[test]
fn sweep_refuses_a_replica_and_a_file_without_a_sweep_rule() {
    let (server, _) = start_leaking_server(1);
    let (sweeper, replica) = (Sweeper::new(RULES), ServerBuilder::without_module().start());
    replica.replicate_from(&server);
    sweeper.run_sweep(&replica.get_url(), "--yes").assert_error("is a replica");
    sweeper.run_undo(&replica.get_url(), "--yes").assert_error("is a replica");
    sweeper.set_rules("k:* repair ttl 1h");
    sweeper.run_sweep(&server.get_url(), "--yes").assert_error("says sweep");
}

#[test]
fn sweep_and_undo_work_on_a_server_that_is_out_of_memory() {
    let (server, mut client) = start_leaking_server(20);
    let (sweeper, url) = (Sweeper::new(RULES), server.get_url());
    client.assert_replies("CONFIG SET maxmemory-policy volatile-lru");
    sweeper.run_sweep(&url, "--dry-run").assert_output(
        0,
        "…a key that gets a TTL can be evicted…",
        "",
    );
    client.assert_replies(
        "CONFIG SET maxmemory-policy noeviction\nCONFIG SET maxmemory 1\nSET j v => -OOM…",
    );
    assert_eq!(
        [sweeper.sweep_keys(&url, "--backup $DIR/backup"), sweeper.undo_keys(&url, "")],
        [20, 20]
    );
}

#[test]
fn sweep_and_undo_work_under_a_reject_rule_and_count_as_no_violation() {
    let (server, mut client) = Server::start_with_rules("");
    client.assert_replies("DEBUG POPULATE 20 k\nSAFE.POLICY SET * reject ttl 1h max 1h");
    let (sweeper, url) = (Sweeper::new("k:* repair ttl 1h max 1h sweep"), server.get_url());
    assert_eq!(sweeper.sweep_keys(&url, ""), 20);
    client.wait_until_idle().assert_replies("SAFE.LOG => []\nSAFE.POLICY SET k:* exempt");
    assert_eq!(sweeper.undo_keys(&url, ""), 20);
}
