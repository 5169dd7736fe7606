//! `audit --html`.

use safestr_testkit::*;

use crate::harness::*;

fn render_html_report(server: &Server, options: &[&str]) -> String {
    let (file, url) = (TextFile::new(""), server.get_url());
    create_cli_command(&[&["audit", &url, "--html", file.path()], options].concat())
        .run()
        .assert_output(0, "", "…");
    file.read_text()
}

#[test]
fn html_report_has_the_findings_and_no_external_resources() {
    let (server, _client) = start_with_sample_keys(ServerBuilder::without_module());
    let rules_file = TextFile::new("user:* audit type hash");
    let html = render_html_report(&server, &["--rules", rules_file.path()]);
    let report = run_json_audit(&server.get_url(), &[]);
    let rule_html =
        format!("<pre>{}\n", find_unruled_shape(&report, "sess:*")["rule"].as_str().unwrap());
    for fragment in [
        "<dd>702</dd>",
        "300 keys without a TTL",
        &rule_html,
        "user:*:profile",
        "&lt;1h",
        "jobs",
        " UTC</time>",
        "Memory by advice",
        "Idle time of keys",
    ] {
        assert!(html.contains(fragment), "no {fragment} in {html}");
    }
    assert!(
        ["src=", "href=", "url(", "<script"]
            .iter()
            .all(|external_reference| !html.contains(external_reference))
    );
}

#[test]
fn html_report_escapes_names_and_masks_ids() {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    let mut tokens: Vec<_> =
        (1..50).map(|index| format!("{:032x}", u128::MAX / 101 * index)).collect();
    for token in &tokens {
        client.assert_replies(&format!("SET <script>alert:{token} v"));
    }
    // This id is in a shape with one key, so no comparison with other keys reveals it.
    tokens.push("f3a91c07be5d4268a7c1d09e4b6f8235".into());
    client.assert_replies(&format!("SETRANGE reset:{} 9999 v", tokens[49]));
    let html = render_html_report(&server, &[]);
    assert!(html.contains("&lt;script&gt;alert:") && !html.contains("<script"), "{html}");
    assert!(
        html.contains("reset:") && tokens.iter().all(|token| !html.contains(&token[..12])),
        "{html}"
    );
}

#[test]
fn proposed_rules_form_a_valid_file() {
    let (server, mut client) = start_with_sample_keys(ServerBuilder::without_module());
    client.populate_keys(40, "SET item:1% v").populate_keys(40, "HSET item:2% f v");
    let html = render_html_report(&server, &[]);
    let blocks = html.split("<pre>").skip(1).map(|tail| tail.split_once("</pre>").unwrap().0);
    let file = TextFile::new(blocks.collect::<String>());
    assert!(file.read_text().contains("sess:* audit") && file.read_text().contains("item:"));
    create_cli_command(&["check", file.path()]).run().assert_output(0, "… rules", "");
}

#[test]
fn html_option_overwrites_only_an_html_file() {
    let server = ServerBuilder::without_module().start();
    let write_report =
        |path: &str| create_cli_command(&["audit", &server.get_url(), "--html", path]).run();
    let (snapshot, old_page) = (TextFile::new("REDIS0009"), TextFile::new("<!doctype html>old"));
    write_report(snapshot.path()).assert_error("is not an HTML page");
    assert_eq!(snapshot.read_text(), "REDIS0009");
    write_report("no-such-directory/report.html").assert_error("a directory that exists");
    write_report(old_page.path()).assert_output(0, "", "");
    assert!(old_page.read_text().contains("TTL audit"));
}
