//! `audit` and `apply` on servers that differ from Redis, as proxies and compatible servers do.

use std::net::TcpListener;

use safestr_testkit::{ServerBuilder, get_server_version, start_cluster};

use crate::harness::*;
use crate::proxy::Deviation::{Edit, IgnoreSelectBelow, Reply, Unknown};
use crate::proxy::{start_proxy, start_routing_proxy};

#[test]
fn audit_fails_on_a_replica_that_never_synchronized() {
    let silent_primary = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = format!("replicaof 127.0.0.1 {}", silent_primary.local_addr().unwrap().port());
    let replica = ServerBuilder::without_module().with_config(&config).start();
    for (missing_commands, cause) in [
        (&["HELLO"][..], "master_link_status is not 'up'"),
        (&["HELLO", "INFO"], "master_link_status is not 'up'"),
        (&["INFO", "ROLE"], "never synchronized"),
        (&["HELLO", "INFO", "ROLE"], "never synchronized"),
    ] {
        let deviations: Vec<_> = missing_commands.iter().map(|name| Unknown(name)).collect();
        create_cli_command(&["audit", &start_proxy(&replica, &deviations)])
            .run()
            .assert_error(cause);
    }
}

#[test]
fn server_with_keys_and_an_unknown_role_gets_a_note() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let report =
        run_json_audit(&start_proxy(&server, &["HELLO", "INFO", "ROLE"].map(Unknown)), &[]);
    assert_eq!(get_key_counts(&report), [SAMPLE_KEY_COUNT, SAMPLE_PERSISTENT_COUNT]);
    assert!(get_notes(&report).contains("outdated replica"), "{report}");
}

#[test]
fn ignored_select_causes_no_duplicate_key_counts() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client
        .populate_keys(10, "SET key:% v")
        .assert_replies("SELECT 3")
        .populate_keys(5, "SET other:% v");
    for deviations in [
        &[IgnoreSelectBelow(u64::MAX), Unknown("INFO")][..],
        &[IgnoreSelectBelow(u64::MAX)],
        &[IgnoreSelectBelow(16)],
    ] {
        let proxy_url = start_proxy(&server, deviations);
        let report = run_json_audit(&proxy_url, &[]);
        assert_eq!(get_key_counts(&report), [10, 10]);
        assert!(get_notes(&report).contains("only database 0"), "{report}");
        create_cli_command(&["audit", &proxy_url, "--db", "3"])
            .run()
            .assert_error("SELECT has no effect");
    }
    let proxy_url = start_proxy(&server, &[IgnoreSelectBelow(16), Unknown("INFO")]);
    create_cli_command(&["audit", &proxy_url])
        .run()
        .assert_error("all 16 databases show the same keys");
    assert_eq!(get_key_counts(&run_json_audit(&proxy_url, &["--db", "0"])), [10, 10]);
}

#[test]
fn databases_with_the_same_keys_are_each_counted() {
    let (server, mut client) =
        ServerBuilder::without_module().with_config("databases 3").start_and_connect();
    client.assert_replies("SET k v\nSELECT 1\nSET k v");
    assert_eq!(
        get_key_counts(&run_json_audit(&start_proxy(&server, &[Unknown("INFO")]), &[])),
        [2, 2]
    );
    client.assert_replies("SELECT 2\nSET k v");
    assert_eq!(get_key_counts(&run_json_audit(&server.get_url(), &[])), [3, 3]);
}

#[test]
fn every_database_is_found_without_info_keyspace() {
    let (server, mut client) =
        ServerBuilder::without_module().with_config("databases 1100").start_and_connect();
    client.assert_replies("SET k v\nSELECT 1099\nSET other v");
    for deviation in [Unknown("INFO"), Edit("INFO keyspace", |_| "# Keyspace\r\n".into())] {
        assert_eq!(
            get_key_counts(&run_json_audit(&start_proxy(&server, &[deviation]), &[])),
            [2, 2]
        );
    }
}

#[test]
fn transient_error_is_not_treated_as_a_denied_command() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.assert_replies("SELECT 3\nSET other v");
    let busy_error = Reply("SELECT", "-BUSY Redis is busy running a script\r\n");
    create_cli_command(&["audit", &start_proxy(&server, &[busy_error])])
        .run()
        .assert_error("refused SELECT: BUSY");
}

#[test]
fn field_ttls_are_found_when_info_does_not_count_them() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.populate_keys(50, "HSET tokens:% field v");
    if get_server_version().has_field_ttls() {
        client.populate_keys(50, "HEXPIRE tokens:% 999 FIELDS 1 field");
    }
    let remove_count =
        |info: &str| info.replace("subexpiry", "a").replace("keys_with_volatile_items", "b");
    let report = run_json_audit(&start_proxy(&server, &[Edit("INFO keyspace", remove_count)]), &[]);
    assert_eq!(
        get_key_counts(&report),
        [50, if get_server_version().has_field_ttls() { 0 } else { 50 }]
    );
    assert_eq!(get_notes(&report), "[]");
}

#[test]
fn cluster_node_is_not_treated_as_a_standalone_server() {
    let nodes = start_cluster([(); 2].map(|()| ServerBuilder::without_module()), 2);
    nodes[0].connect().assert_replies("SET {b}key v");
    for missing_commands in [&["CLUSTER", "HELLO"][..], &["CLUSTER", "HELLO", "INFO"]] {
        let deviations: Vec<_> = missing_commands.iter().map(|name| Unknown(name)).collect();
        let proxy_url = start_proxy(&nodes[0], &deviations);
        create_cli_command(&["audit", &proxy_url]).run().assert_error("allow CLUSTER NODES");
    }
}

#[test]
fn audit_fails_if_a_proxy_switches_backends() {
    let ((first_server, _client), second_server) = (
        start_with_sample_keys(ServerBuilder::without_module()),
        ServerBuilder::without_module().start(),
    );
    let select_backend = |scan_count: usize| scan_count.min(1);
    let proxy_url =
        start_routing_proxy(vec![first_server.port, second_server.port], &[], select_backend);
    create_cli_command(&["audit", &proxy_url]).run().assert_error("run_id changed");
}

#[test]
fn replicas_that_info_omits_are_reported() {
    let (primary, replica) =
        (ServerBuilder::with_rules("").start(), ServerBuilder::with_rules("").start());
    replica.replicate_from(&primary);
    let file = TextFile::new("");
    let run_diff = |deviation| {
        create_cli_command(&["diff", file.path(), &start_proxy(&primary, &[deviation])]).run()
    };
    run_diff(Edit("INFO replication", |_| String::new())).assert_error("use --node-only");
    run_diff(Edit("INFO replication", |info| info.replace("slave0:", "hidden:"))).assert_output(
        2,
        "…: same",
        "…omits the address of 1 replica…",
    );
}

#[test]
fn save_detects_redis_6_without_hello() {
    let server = ServerBuilder::with_rules("").start();
    let (file, proxy_url) = (TextFile::new("a* audit"), start_proxy(&server, &[Unknown("HELLO")]));
    let output = create_cli_command(&["apply", file.path(), &proxy_url, "--save"]).run();
    match get_server_version().redis_version < (7, 0) {
        true => output.assert_output(2, "…: changed…", "…in force but not saved…6.2…"),
        false => output.assert_output(0, "…in force and saved on 1 node", ""),
    };
}

#[test]
fn server_without_acls_receives_only_the_password() {
    let server = ServerBuilder::without_module().with_config("requirepass secret").start();
    let arity_error = Reply("AUTH ann", "-ERR wrong number of arguments for 'auth' command\r\n");
    let proxy_url = start_proxy(&server, &[arity_error]).replace("://", "://ann:secret@");
    assert_eq!(get_key_counts(&run_json_audit(&proxy_url, &[])), [0, 0]);
}
