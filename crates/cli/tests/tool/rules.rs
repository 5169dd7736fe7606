//! `check`, `diff` and `apply` on a primary and its replicas.

use safestr_testkit::*;

use crate::harness::*;

const RULES_WITH_EVERY_OPTION: &str = "\
# Each option must round-trip through a node.
session:*   reject ttl 30m max 31d grace 2s sweep
tag:*       repair ttl 1d type set,zset renew db 0
café\\x20*   audit type any
db          exempt db 3
";

fn start_primary_and_replica(
    primary_rules: &str,
    replica_builder: ServerBuilder,
) -> (Server, Server) {
    let (primary, replica) =
        (ServerBuilder::with_rules(primary_rules).start(), replica_builder.start());
    replica.replicate_from(&primary);
    (primary, replica)
}

#[test]
fn check_reports_the_invalid_line() {
    create_cli_command(&["check", TextFile::new(RULES_WITH_EVERY_OPTION).path()])
        .run()
        .assert_output(0, "…: 4 rules", "");
    let invalid_file = TextFile::new("# sessions\r\n\r\na* audit\r\nb* repair\r\n");
    let expected_error = format!("{}:4: rule 2 'b*': 'repair' needs a ttl…", invalid_file.path());
    create_cli_command(&["check", invalid_file.path()]).run().assert_output(1, "", &expected_error);
    let latin1_file = TextFile::new(b"a* audit\ncaf\xe9:* exempt");
    create_cli_command(&["check", latin1_file.path()]).run().assert_output(
        1,
        "",
        "…:2: this is not UTF-8…",
    );
    create_cli_command(&["check", "no-such.rules"]).run().assert_error("cannot read no-such.rules");
}

#[test]
fn apply_makes_the_changes_that_diff_shows() {
    let (primary, replica) =
        start_primary_and_replica("old:* audit session:* audit", ServerBuilder::with_rules(""));
    let (file, url) = (TextFile::new(RULES_WITH_EVERY_OPTION), primary.get_url());
    let run_cli = |command| create_cli_command(&[command, file.path(), &url]).run();
    let (primary_address, replica_address) = (primary.get_address(), replica.get_address());
    let unsaved_note = "  not saved: a restart would load other rules";
    let diff_lines =
        "\n  - old:* audit\n  - session:* audit\n  + session:* reject ttl 30m max 31d…";

    run_cli("diff").assert_output(
        1,
        &format!("{primary_address}: differs{diff_lines}\n{replica_address}: differs…"),
        "",
    );
    run_cli("apply").assert_output(
        0,
        &format!("{primary_address}: changed{diff_lines}\n4 rules in force on 2 nodes"),
        "",
    );
    primary.connect().assert_replies("SET session:1 v => -TTLPOLICY…");
    run_cli("diff").assert_output(
        0,
        &format!(
            "{primary_address}: same\n{unsaved_note}\n{replica_address}: same\n{unsaved_note}"
        ),
        "",
    );
    run_cli("apply").assert_output(0, "4 rules in force on 2 nodes", "");
}

#[test]
fn replica_address_routed_to_its_primary_is_an_error() {
    let primary = ServerBuilder::with_rules("a* audit").start();
    let replica = ServerBuilder::without_module()
        .with_config(&format!("replica-announce-port {}", primary.port))
        .start();
    replica.replicate_from(&primary);
    let output =
        create_cli_command(&["diff", TextFile::new("a* audit").path(), &primary.get_url()]).run();
    output.assert_output(2, "…: same", "…but a primary answers there…");
}

#[test]
fn apply_changes_no_node_given_an_invalid_file_or_a_replica() {
    let (primary, replica) =
        start_primary_and_replica("old:* audit", ServerBuilder::with_rules(""));
    let run_apply = |rules, server: &Server| {
        create_cli_command(&["apply", TextFile::new(rules).path(), &server.get_url()]).run()
    };
    run_apply("a* audit\nb* oops", &primary).assert_error(":2: rule 2");
    run_apply("# nothing yet\n", &primary).assert_error("--allow-empty");
    run_apply("a* audit", &replica)
        .assert_error(&format!("its primary, {}", primary.get_address()));
    assert_eq!(primary.connect().get_module_stat("rules"), 1);

    let output = create_cli_command(&[
        "apply",
        TextFile::new("").path(),
        &primary.get_url(),
        "--allow-empty",
    ])
    .run();
    output.assert_output(0, "…- old:* audit\n0 rules in force on 2 nodes", "");
}

#[test]
fn node_without_the_module_is_reported() {
    let (primary, replica) = start_primary_and_replica("", ServerBuilder::without_module());
    let file = TextFile::new("a* audit");
    let cause = format!("safestr: {}: the safestr module is not loaded", replica.get_address());
    let run_cli = |command, server: &Server| {
        create_cli_command(&[command, file.path(), &server.get_url()]).run()
    };
    run_cli("diff", &replica).assert_output(2, "", &cause);
    run_cli("diff", &primary).assert_output(2, "…: differs…", &cause);
    run_cli("apply", &primary).assert_output(
        2,
        "…: changed…",
        &format!("{cause}\n…failed on 1 of 2 nodes"),
    );
}

#[test]
fn unsynchronized_replica_is_reported() {
    // The primary lists the replica, but delays its first synchronization.
    let delay_config = "repl-diskless-sync yes\nrepl-diskless-sync-delay 600";
    let (primary, mut client) =
        ServerBuilder::with_rules("").with_config(delay_config).start_and_connect();
    let replica = ServerBuilder::with_rules("")
        .with_config(&format!("replicaof 127.0.0.1 {}", primary.port))
        .start();
    wait_until("the replica is listed", || {
        client.get_info_field("replication", "slave0").is_some()
    });
    let file = TextFile::new("a* audit");
    let output =
        create_cli_command(&["apply", file.path(), &primary.get_url(), "--wait", "1"]).run();
    let cause =
        format!("safestr: {}: its rules differ…+ a* audit…1 of 2 nodes", replica.get_address());
    output.assert_output(2, "…: changed…", &cause);
}

#[test]
fn node_only_sets_a_replica_whose_primary_lacks_the_module() {
    let (primary, replica) =
        (ServerBuilder::without_module().start(), ServerBuilder::with_rules("").start());
    replica.replicate_from(&primary);
    let output = create_cli_command(&[
        "apply",
        TextFile::new("a* audit").path(),
        &replica.get_url(),
        "--node-only",
    ])
    .run();
    output.assert_output(0, "…1 rule in force on 1 node", "");
}

#[test]
fn synchronized_replica_accepts_rules_only_after_promotion() {
    let (_primary, replica) =
        start_primary_and_replica("old:* audit", ServerBuilder::with_rules(""));
    let (mut client, file) = (replica.connect(), TextFile::new("a* audit"));
    wait_until("the replica has the rule", || client.get_module_stat("rules") == 1);
    let run_apply =
        || create_cli_command(&["apply", file.path(), &replica.get_url(), "--node-only"]).run();
    run_apply().assert_error("the node takes its rules from its primary");
    client.assert_replies("REPLICAOF NO ONE");
    run_apply().assert_output(0, "…: changed…1 rule in force on 1 node", "");
}

#[test]
fn chained_replicas_are_not_contacted() {
    let (primary, replica) = start_primary_and_replica("", ServerBuilder::with_rules(""));
    let chained_replica = ServerBuilder::with_rules("").start();
    chained_replica.replicate_from(&replica);
    let mut client = chained_replica.connect();
    let initial_connection_count = client.get_info_field("stats", "total_connections_received");
    let output = create_cli_command(&["diff", TextFile::new("").path(), &primary.get_url()]).run();
    output.assert_output(0, "…: same\n…: same", "…: its own replicas are not checked");
    assert_eq!(
        client.get_info_field("stats", "total_connections_received"),
        initial_connection_count
    );
}

#[test]
fn saved_rules_persist_across_a_restart_or_save_fails() {
    let (mut primary, mut replica) = start_primary_and_replica("", ServerBuilder::with_rules(""));
    let file = TextFile::new(RULES_WITH_EVERY_OPTION);
    let output = create_cli_command(&["apply", file.path(), &primary.get_url(), "--save"]).run();
    if get_server_version().redis_version < (7, 0) {
        output.assert_output(
            2,
            "…: changed…",
            "…in force but not saved…6.2…failed on 2 of 2 nodes",
        );
        return;
    }
    output.assert_output(0, "…4 rules in force and saved on 2 nodes", "");
    primary.kill();
    for server in [&mut replica, &mut primary] {
        server.restart();
        create_cli_command(&["diff", file.path(), &server.get_url(), "--node-only"])
            .run()
            .assert_output(0, "…: same", "");
    }
}

#[test]
fn save_is_refused_if_a_restart_would_fail() {
    let module_path = get_module_path(ModuleBuild::Release).to_str().unwrap();
    let mut server =
        ServerBuilder::without_module().with_arguments(&["--loadmodule", module_path]).start();
    let file = TextFile::new("a* audit");
    let output = create_cli_command(&["apply", file.path(), &server.get_url(), "--save"]).run();
    output.assert_output(2, "…: changed…", "…in force but not saved…policy-file=…");
    assert_eq!(server.restart().get_module_stat("rules"), 0);
}

#[test]
fn save_uses_the_policy_file_of_each_node() {
    let node_files = [TextFile::new("old:* repair ttl 1h sweep"), TextFile::new("")];
    let [primary_argument, replica_argument] =
        node_files.each_ref().map(|file| format!("policy-file={}", file.path()));
    let (primary, mut replica) =
        start_primary_and_replica(&primary_argument, ServerBuilder::with_rules(&replica_argument));
    let file = TextFile::new(RULES_WITH_EVERY_OPTION);
    let run_cli = |arguments: &[&str]| {
        create_cli_command(&[arguments, &[file.path(), &primary.get_url()]].concat()).run()
    };
    run_cli(&["apply"]).assert_output(0, "…4 rules in force on 2 nodes", "");
    run_cli(&["diff"]).assert_output(0, "…: same\n  not saved…: same\n  not saved…", "");
    run_cli(&["apply", "--save"]).assert_output(0, "4 rules in force and saved on 2 nodes", "");
    run_cli(&["diff"]).assert_output(
        0,
        &format!("{}: same\n{}: same", primary.get_address(), replica.get_address()),
        "",
    );
    assert_eq!(replica.restart().get_module_stat("rules"), 4);
}

#[test]
fn user_without_the_config_permission_gets_noperm() {
    let server = ServerBuilder::with_rules("").start();
    server.connect_as_user("reader", "~* +@all -config");
    let url = format!("redis://reader:secret@{}", server.get_address());
    create_cli_command(&["apply", TextFile::new("a* audit").path(), &url])
        .run()
        .assert_error("NOPERM");
}

#[test]
fn url_with_a_database_is_refused() {
    let (server, file) = (ServerBuilder::with_rules("").start(), TextFile::new("a* audit"));
    for (suffix, db) in [("/2", 2), ("/0", 0), ("?db=2", 2)] {
        for command in ["apply", "diff"] {
            let output =
                create_cli_command(&[command, file.path(), &(server.get_url() + suffix)]).run();
            output.assert_error(&format!("the option 'db {db}'"));
        }
    }
    assert_eq!(server.connect().get_module_stat("rules"), 0);
}
