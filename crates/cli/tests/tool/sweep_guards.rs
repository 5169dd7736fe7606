//! The checks that `sweep` and `apply` make before a sweep starts.

use safestr_testkit::*;

use crate::proxy::start_observing_proxy;
use crate::sweeper::*;

const MATCH_ALL_RULES: &str = "* repair ttl 1h type any sweep";
const KEEP_SHAPE_ERROR: &str =
    "safestr: nothing was changed: the rule '* repair…' reaches …keep…--force";

#[test]
fn sweep_and_apply_refuse_a_keep_shape_and_too_many_changes() {
    for command in ["sweep --yes", "apply"] {
        let (server, mut client) = Server::start_with_rules("");
        client
            .assert_replies("DEBUG POPULATE 500 k")
            .populate_keys(40, "SADD _kombu.binding.queue% v");
        let sweeper = Sweeper::new(MATCH_ALL_RULES);
        let run_command = |options: &str| {
            sweeper
                .create_command(&format!("{command} $DIR/ttl.rules {} {options}", server.get_url()))
                .run()
        };
        run_command("").assert_output(
            2,
            "The rules reach 540 keys…_kombu.binding…keep…k:*…",
            KEEP_SHAPE_ERROR,
        );
        run_command("--force --max-changes 539").assert_output(
            2,
            "…",
            "…540 keys, more than --max-changes 539",
        );
        client.assert_replies("SAFE.POLICY LIST => []");
        assert_eq!(client.count_persistent_keys(), 540);

        sweeper.set_rules(&format!("{MATCH_ALL_RULES}; _kombu* exempt"));
        run_command("--max-changes 500").assert_output(0, "The rules reach 500 keys…", "");
        assert_eq!(client.wait_until_idle().count_persistent_keys(), 40);
        sweeper.set_rules(MATCH_ALL_RULES);
        run_command("--force").assert_output(0, "The rules reach 40 keys…", "");
        assert_eq!(client.wait_until_idle().count_persistent_keys(), 0);
    }
}

/// The audit lists only the rarest shapes of a rule.
#[test]
fn keep_shape_is_detected_among_many_rarer_shapes() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    for db in 0..16 {
        client.assert_replies(&format!("SELECT {db}"));
        for template in ["SET a:% v", "SADD b:% v", "RPUSH c:% v", "HSET d:% f v", "ZADD e:% 1 v"] {
            client.populate_keys(30, template);
        }
    }
    client.populate_keys(900, "HSET asynq:{default}:t:% f v");
    let sweeper = Sweeper::new(MATCH_ALL_RULES);
    sweeper.run_sweep(&server.get_url(), "--yes").assert_output(
        2,
        "…asynq…keep…are not listed.",
        KEEP_SHAPE_ERROR,
    );
    sweeper.run_sweep(&format!("{}/15", server.get_url()), "--dry-run").assert_output(
        2,
        "…",
        KEEP_SHAPE_ERROR,
    );
    assert_eq!(sweeper.sweep_keys(&format!("{}/14", server.get_url()), ""), 150);
}

#[test]
fn a_shape_that_the_application_persists_is_refused() {
    let (server, mut client) = Server::start_with_rules("k:* audit ttl 1h");
    client.populate_keys(60, "SET k:% v EX 900").populate_keys(30, "PERSIST k:%").wait_until_idle();
    let sweeper = Sweeper::new(MATCH_ALL_RULES);
    sweeper.run_sweep(&server.get_url(), "--yes").assert_output(2, "…", KEEP_SHAPE_ERROR);
    let url = create_sweep_user(&server, "");
    sweeper.run_sweep(&url, "--yes").assert_output(2, "…", "…SAFE.LOG is denied…--force");
    assert_eq!(client.count_persistent_keys(), 30);
}

#[test]
fn guards_apply_to_keys_created_after_the_preview() {
    for (write, options, expected_error) in [
        ("SADD _kombu.binding.celery v", "", "…a known library needs appeared after the preview…"),
        ("SET late v", "--max-changes 5", "…would exceed --max-changes 5…"),
    ] {
        let (server, mut client) = start_leaking_server(5);
        let sweeper = Sweeper::new(MATCH_ALL_RULES);
        // The journal's directory is created after the preview, and before the sweep connects.
        let (journal_path, writer) =
            (sweeper.get_path("safestr"), std::sync::Mutex::new(server.connect()));
        let port = start_observing_proxy(server.port, move |request| {
            if request.contains("HELLO") && std::path::Path::new(&journal_path).exists() {
                writer.lock().unwrap().assert_replies(write);
            }
        });
        let output =
            sweeper.run_sweep(&format!("redis://127.0.0.1:{port}"), &format!("--yes {options}"));
        output.assert_output(2, "The rules reach 5 keys…", expected_error);
        assert_eq!(client.count_persistent_keys(), if options.is_empty() { 1 } else { 6 });
    }
}

#[test]
fn apply_needs_a_preview_only_for_a_wider_sweep() {
    let (server, mut client) =
        Server::start_with_rules("a:* repair ttl 1h sweep b:* repair ttl 1h sweep");
    server.connect_as_user("deployer", "~* +@all -scan");
    let url = format!("redis://deployer:secret@{}", server.get_address());
    let run_apply = |rules, options| {
        Sweeper::new(rules).create_command(&format!("apply $DIR/ttl.rules {url} {options}")).run()
    };
    let warning = "safestr: the sweep starts without a preview: …SCAN…";
    run_apply("a:* repair ttl 1h sweep", "").assert_output(0, "…: changed…", warning);
    run_apply("a:* repair ttl 1h sweep", "").assert_output(0, "1 rule in force on 1 node", "");
    run_apply(RULES, "").assert_error("the sweep's preview failed (--force continues without it)");
    run_apply(RULES, "--force --max-changes 9")
        .assert_error("--max-changes needs the sweep's preview");
    client.assert_replies("SAFE.POLICY LIST => [[\"pattern\", \"a:*\"…");
    run_apply(RULES, "--force").assert_output(0, "…: changed…", warning);
}

#[test]
fn sweep_warns_of_each_query_that_undo_needs_and_the_user_lacks() {
    let (server, _) = Server::start_with_rules("");
    for (extra_rules, query) in [("+@all -safe.journal", "SAFE.JOURNAL"), ("+@all -info", "INFO")] {
        let output =
            Sweeper::new(RULES).run_sweep(&create_sweep_user(&server, extra_rules), "--dry-run");
        output.assert_output(
            0,
            "…",
            &format!("…undo would not work for this user, since it needs {query}…"),
        );
    }
}

/// The new primary has not seen the reads that the old one served.
#[test]
fn min_idle_is_refused_after_a_recent_failover() {
    let [(old_primary, _), (new_primary, mut client)] = [5, 0].map(start_leaking_server);
    new_primary.replicate_from(&old_primary);
    let (sweeper, url) = (Sweeper::new(RULES), new_primary.get_url());
    assert_eq!(sweeper.sweep_keys(&old_primary.get_url(), "--min-idle 7d"), 0);
    client.assert_replies("REPLICAOF NO ONE");
    sweeper
        .run_sweep(&url, "--yes --min-idle 7d")
        .assert_error("a failover or a restart within --min-idle");
    sweeper.run_sweep(&url, "--dry-run --min-idle 1ms").assert_output(0, "…", "");
    Sweeper::new(RULES).run_sweep(&url, "--dry-run --min-idle 7d").assert_output(
        0,
        "…",
        "…it may have been a replica…",
    );
}
