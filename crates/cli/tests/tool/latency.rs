//! `audit` on a distant server, where several requests are pending at once.

use std::time::Duration;

use safestr_testkit::*;

use crate::harness::*;

const PROXY_LATENCY: Duration = Duration::from_millis(10);
const HASH_COUNT: usize = 6_000;

#[test]
fn high_latency_server_returns_the_same_report_in_fewer_pages() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.send_bulk_commands(0..HASH_COUNT, "HSET device:% token v");
    client.populate_keys(700, "HSET device:1 field% v");
    let has_field_ttls = get_server_version().has_field_ttls();
    if has_field_ttls {
        client.populate_keys(HASH_COUNT / 2, "HEXPIRE device:% 999 FIELDS 1 token");
    }
    let hash_count = HASH_COUNT as u64;
    let persistent_hash_count = if has_field_ttls { hash_count / 2 } else { hash_count };
    let expected_counts =
        [SAMPLE_KEY_COUNT + hash_count, SAMPLE_PERSISTENT_COUNT + persistent_hash_count];

    let url = format!("redis://127.0.0.1:{}", start_delay_proxy(server.port, PROXY_LATENCY));
    let mut find_max_page_size = |options: &[&str]| {
        client.assert_replies(
            "CONFIG SET slowlog-max-len 100000\nCONFIG SET slowlog-log-slower-than 0\nSLOWLOG RESET",
        );
        assert_eq!(get_key_counts(&run_json_audit(&url, options)), expected_counts);
        let entries = client.run_command("SLOWLOG GET 100000").get_items();
        let commands = entries.iter().map(|entry| entry.get_items()[3].get_items());
        let scans = commands.filter(|args| args[0].to_text() == "SCAN");
        scans.map(|args| args[3].to_text().parse::<u32>().unwrap()).max()
    };
    assert_eq!(find_max_page_size(&[]), Some(4_000));
    assert_eq!(find_max_page_size(&["--rate", "30000"]), Some(3_000));
}
