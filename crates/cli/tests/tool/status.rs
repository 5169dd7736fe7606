//! `safestr status`.

use safestr_testkit::*;
use serde_json::{Value as Json, json};

use crate::harness::*;

const RULES: &str = "sess:* repair ttl 1h grace 0; cache:* audit";

fn run_json_status(url: &str) -> Json {
    create_cli_command(&["status", url, "--json"]).run().parse_json()
}

#[test]
fn status_sums_counters_and_merges_logs_of_a_cluster() {
    let mut nodes = start_cluster([(); 2].map(|()| ServerBuilder::with_rules(RULES)), 2);
    let mut clients = nodes.each_ref().map(Server::connect);
    clients[0].populate_keys(3, "SET sess:{b}:% v").wait_until_idle();
    clients[1].populate_keys(3, "SET sess:{a}:% v").wait_until_idle();
    clients[1].run_args(&["SET", "sess:{a}:\x1b[2J", "v"]);
    clients[1].wait_until_idle();

    let report = run_json_status(&nodes[0].get_url());
    for node in report["nodes"].as_array().unwrap() {
        assert_eq!(node["role"], "primary");
        assert_eq!(node["version"], env!("CARGO_PKG_VERSION"));
        assert_eq!(node["policy-digest"], clients[0].get_policy_digest());
        assert_eq!((&node["saved"], &node["sweep"]), (&json!(true), &Json::Null));
    }
    let rule = &report["rules"][0];
    assert_eq!(json!([rule["pattern"], rule["repaired"], rule["nodes"]]), json!(["sess:*", 7, 2]));
    let log = report["log"].as_array().unwrap();
    let repairs: Vec<_> = log.iter().filter(|group| group["outcome"] == "repaired").collect();
    assert_eq!((repairs.len(), &repairs[0]["count"]), (1, &json!(7)), "{log:#?}");

    let second_node = create_cli_command(&["status", &nodes[1].get_url(), "--node-only"]).run();
    second_node.assert_output(0, r"node …sess:*   repair  -   1 …4…sess:{a}:\u{1b}[2J…", "");

    clients[1].assert_replies("SAFE.POLICY SET cache:* repair ttl 1h");
    let report = run_json_status(&nodes[0].get_url());
    assert_eq!(report["rules"].as_array().unwrap().len(), 3);
    let status = create_cli_command(&["status", &nodes[0].get_url()]).run();
    status.assert_output(0, "…  no  …The nodes have different rules…", "");

    nodes[1].kill();
    let error = format!("safestr: {}: cannot connect…", nodes[1].get_address());
    let status = create_cli_command(&["status", &nodes[0].get_url()]).run();
    status.assert_output(2, "…primary  error…sess:*…", &error);
}

#[test]
fn status_shows_a_sweep_deferred_by_a_client_pause() {
    let (server, mut client) = Server::start_with_rules("");
    client.populate_keys(100, "SET old:% v");
    client.assert_replies(
        "MULTI\nSAFE.POLICY SET old:* repair ttl 1h sweep\nCLIENT PAUSE 60000 WRITE\nEXEC",
    );
    let report = run_json_status(&server.get_url());
    assert_eq!(report["nodes"][0]["sweep"]["scanned"], 0, "{report:#}");
    client.assert_replies("CLIENT UNPAUSE").wait_until_idle();
    let report = run_json_status(&server.get_url());
    assert_eq!(
        (&report["nodes"][0]["sweep"], &report["rules"][0]["swept"]),
        (&Json::Null, &json!(100))
    );
}

#[test]
fn status_lists_nodes_without_the_module() {
    let [primary, replica] = [(); 2].map(|()| ServerBuilder::without_module().start());
    replica.replicate_from(&primary);
    let report = run_json_status(&primary.get_url());
    let nodes = &report["nodes"];
    assert_eq!(
        json!([nodes[0]["role"], nodes[1]["role"], nodes[1]["version"]]),
        json!(["primary", "replica", null])
    );
    assert_eq!((&report["rules"], &report["log"]), (&json!([]), &json!([])));
}
