//! The script for redis_exporter, and the alerts on its series.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{fs, io};

use safestr_testkit::*;

const SCRIPT_PATH: &str = "contrib/redis_exporter.lua";
const EXPORTER_ACL_GRANT: &str = "+eval +info +safe.policy|list";
/// The first line that docs/monitoring.md offers for Redis 7.0 and later.
const READ_ONLY_SHEBANG: &str = "#!lua flags=no-writes,allow-stale";

/// The exporter's response for `/metrics`.
struct Metrics {
    text: String,
}

impl Metrics {
    fn scrape_server(server: &Server, acl_grant: &str) -> Self {
        Self::scrape_with_script(server, acl_grant, &get_project_path(SCRIPT_PATH))
    }

    fn scrape_with_script(server: &Server, acl_grant: &str, script: &Path) -> Self {
        server
            .connect()
            .assert_replies(&format!("ACL SETUSER exporter reset on >pw +@connection {acl_grant}"));
        let address = format!("127.0.0.1:{}", find_free_port());
        let mut exporter = Command::new("prometheus-redis-exporter")
            .arg(format!("--redis.addr=127.0.0.1:{}", server.port))
            .arg(format!("--web.listen-address={address}"))
            .arg(format!("--script={}", script.display()))
            .args(["--redis.user=exporter", "--redis.password=pw"])
            .stderr(Stdio::null())
            .spawn()
            .expect("prometheus-redis-exporter must be on the PATH");
        let mut text = String::new();
        let mut fetch_metrics = || -> io::Result<usize> {
            let mut socket = TcpStream::connect(&address)?;
            socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
            socket.read_to_string(&mut text)
        };
        wait_until("the exporter responds or exits", || {
            fetch_metrics().is_ok() || exporter.try_wait().unwrap().is_some()
        });
        exporter.kill().and_then(|()| exporter.wait()).unwrap();
        assert!(text.lines().any(|line| line == "redis_up 1"), "redis_up is not 1:\n{text}");
        Self { text }
    }

    /// The value of the series whose `key` label is `safestr_<name>`.
    fn get_value(&self, name: &str) -> Option<&str> {
        let label = format!("key=\"safestr_{name}\"}} ");
        let mut series = self.text.lines().filter(|line| line.starts_with("redis_script_values{"));
        series.find_map(|line| Some(line.split_once(&label)?.1))
    }

    #[track_caller]
    fn assert_values(&self, expected: &[(&str, &str)]) {
        for &(name, get_value) in expected {
            assert_eq!(self.get_value(name), Some(get_value), "{name} in\n{}", self.text);
        }
    }
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn each_rule_has_its_own_series() {
    let (server, mut client) =
        Server::start_with_rules("s:* reject ttl 1m; s:* reject ttl 1m db 3");
    client.assert_replies(
        r#"SAFE.POLICY SET "\xff,=*" audit
        SAFE.POLICY SET "s:* db 3" audit
        SET s:1 v => -TTLPOLICY…
        SELECT 3
        SET s:1 v => -TTLPOLICY…
        SET s:2 v => -TTLPOLICY…"#,
    );
    Metrics::scrape_server(&server, EXPORTER_ACL_GRANT).assert_values(&[
        ("loaded", "1"),
        ("rules", "4"),
        ("rules_readable", "1"),
        ("refused", "3"),
        ("rule_refused:s:*", "1"),
        ("rule_refused:s:* db 3", "2"),
        (r"rule_refused:s:*\\x20db\\x203", "0"),
        ("rule_renewed:s:*", "0"),
        (r"rule_leaked:\\xff,=*", "0"),
    ]);
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn node_without_the_module_is_up_and_reports_loaded_0() {
    let metrics = Metrics::scrape_server(&ServerBuilder::without_module().start(), "+eval +info");
    assert_eq!((metrics.get_value("loaded"), metrics.get_value("rules")), (Some("0"), None));
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn user_without_policy_list_permission_gets_the_totals() {
    let metrics =
        Metrics::scrape_server(&ServerBuilder::with_rules("s:* audit").start(), "+eval +info");
    metrics.assert_values(&[("loaded", "1"), ("rules", "1"), ("rules_readable", "0")]);
    assert_eq!(metrics.get_value("rule_leaked:s:*"), None);
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn replica_reports_the_digest_of_its_primary() {
    let (primary, replica) =
        (ServerBuilder::with_rules("s:* audit").start(), ServerBuilder::with_rules("").start());
    let (primary_metrics, standalone_metrics) = (
        Metrics::scrape_server(&primary, EXPORTER_ACL_GRANT),
        Metrics::scrape_server(&replica, EXPORTER_ACL_GRANT),
    );
    standalone_metrics.assert_values(&[("rules", "0"), ("policy_from_primary", "0")]);
    let digest = primary_metrics.get_value("policy_digest").unwrap();
    assert_ne!(standalone_metrics.get_value("policy_digest").unwrap(), digest);

    replica.replicate_from(&primary);
    wait_until("the replica has the rule", || replica.connect().get_module_stat("rules") == 1);
    let replica_metrics = Metrics::scrape_server(&replica, EXPORTER_ACL_GRANT);
    replica_metrics.assert_values(&[("policy_digest", digest), ("policy_from_primary", "1")]);
    assert!(
        replica_metrics.text.contains("role=\"slave\""),
        "the leak alert identifies a replica by this label"
    );
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn documented_shebang_allows_scraping_a_paused_or_stale_node() {
    let documentation = read_project_file("docs/monitoring.md");
    assert!(
        documentation.contains(READ_ONLY_SHEBANG) && documentation.contains(EXPORTER_ACL_GRANT)
    );
    let (server, mut client) = Server::start_with_rules("s:* audit");
    let script = format!("{READ_ONLY_SHEBANG}\n{}", read_project_file(SCRIPT_PATH));
    if get_server_version().redis_version < (7, 0) {
        let reply = client.run_args(&["EVAL", &script, "0"]);
        return assert!(reply.matches_pattern("-ERR Error compiling script…"), "{reply}");
    }
    let path = server.get_file_path("script.lua");
    fs::write(&path, script).unwrap();
    let stale_replica_commands =
        format!("CONFIG SET replica-serve-stale-data no\nREPLICAOF 127.0.0.1 {}", find_free_port());
    for commands in
        ["CLIENT PAUSE 600000 WRITE".into(), format!("CLIENT UNPAUSE\n{stale_replica_commands}")]
    {
        client.assert_replies(&commands);
        Metrics::scrape_with_script(&server, EXPORTER_ACL_GRANT, &path)
            .assert_values(&[("rules", "1")]);
    }
}

#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn documented_catch_all_rule_counts_new_leaks_but_not_exempt_keys() {
    let rules = "* audit type any\nuser:*:profile exempt";
    assert!(read_project_file("docs/monitoring.md").contains(rules));
    let (server, mut client) = Server::start_with_rules("");
    assert!(client.run_args(&["SAFE.POLICY", "LOAD", rules]).matches_pattern("OK"));
    client
        .assert_replies("HSET user:1:profile f v\nSET cached v EX 600\nSET new:1 v\nRPUSH new:2 v")
        .wait_until_idle();
    Metrics::scrape_server(&server, EXPORTER_ACL_GRANT).assert_values(&[("rule_leaked:*", "2")]);
}

/// The alerts' unit tests define their own series, so they cannot detect a misspelled name.
#[test]
#[ignore = "needs prometheus-redis-exporter"]
fn alerts_use_only_series_that_the_exporter_serves() {
    let (server, mut client) = Server::start_with_rules("s:* audit");
    client.assert_replies("SET a v\nSET b v\nSET c v EX 600");
    let metrics = Metrics::scrape_server(&server, EXPORTER_ACL_GRANT);
    let alerts = read_project_file("contrib/prometheus-alerts.yml");
    let names = alerts.split("key=\"safestr_").skip(1).map(|tail| tail.split('"').next().unwrap());
    assert!(names.map(|name| assert!(metrics.get_value(name).is_some(), "{name}")).count() > 7);
    for line in [r#"redis_db_keys{db="db0"} 3"#, r#"redis_db_keys_expiring{db="db0"} 1"#] {
        assert!(
            metrics.text.lines().any(|actual_line| actual_line == line),
            "no {line} in\n{}",
            metrics.text
        );
    }
}

#[test]
#[ignore = "needs promtool"]
fn alerts_pass_their_unit_tests() {
    let mut promtool = Command::new("promtool");
    promtool.args(["test", "rules"]).arg(get_project_path("tests/prometheus/alerts.yml"));
    let output = promtool.output().expect("promtool must be on the PATH");
    let report = [output.stdout, output.stderr].concat();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&report));
}
