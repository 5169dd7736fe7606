//! Checks the README and the docs against a server.
//!
//! A transcript is a `console` block. A line that starts with `> ` is a command for redis-cli, and
//! the following lines are its output, in which `…` matches any text and `⋮` any lines.
//! `[a second later]` waits for a second, and then until the module is idle.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use safestr_testkit::*;

const DELAY_MARKER: &str = "[a second later]";
const LINES_WILDCARD: &str = "⋮";

/// An interactive redis-cli.
struct CliSession {
    process: Child,
    output_lines: Lines<BufReader<ChildStdout>>,
}

impl CliSession {
    fn start(server: &Server) -> Self {
        let mut process = Command::new(get_redis_cli_path())
            .args(["--no-raw", "-p", &server.port.to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output_lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, output_lines }
    }

    /// Waits for the reply, and returns its lines.
    fn run_command(&mut self, command: &str) -> Vec<String> {
        // redis-cli rejects an unbalanced quote without sending it, so that error marks the end of
        // the reply, even in `MULTI` or before `AUTH`.
        writeln!(self.process.stdin.as_mut().unwrap(), "{command}\n\"").unwrap();
        let lines = self.output_lines.by_ref().map(Result::unwrap);
        // redis-cli prints the duration of a slow command, as in `(0.52s)`.
        lines
            .take_while(|line| line != "Invalid argument(s)")
            .filter(|line| !matches_pattern(line, "(….…s)"))
            .collect()
    }
}

impl Drop for CliSession {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn extract_code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let opening_fence = format!("```{language}\n");
    page.split(&opening_fence).skip(1).filter_map(|block| block.split("```").next()).collect()
}

fn matches_output(actual_lines: &[String], patterns: &[&str]) -> bool {
    match patterns.split_first() {
        None => actual_lines.is_empty(),
        Some((&LINES_WILDCARD, patterns)) => {
            (0..=actual_lines.len()).any(|index| matches_output(&actual_lines[index..], patterns))
        }
        Some((pattern, patterns)) => actual_lines.split_first().is_some_and(|(line, lines)| {
            matches_pattern(line.trim_end(), pattern) && matches_output(lines, patterns)
        }),
    }
}

/// Compares the output of `TTL`, which may be lower by `elapsed_seconds`. It may also be higher by
/// one, since a page shows the TTL a second after it was set.
fn matches_ttl_output(actual_lines: &[String], patterns: &[&str], elapsed_seconds: i64) -> bool {
    let parse_ttl =
        |line: &str| line.strip_prefix("(integer) ")?.parse::<i64>().ok().filter(|&ttl| ttl > 0);
    let ([line], [pattern]) = (actual_lines, patterns) else { return false };
    parse_ttl(line)
        .zip(parse_ttl(pattern))
        .is_some_and(|(actual, expected)| (-1..=elapsed_seconds).contains(&(expected - actual)))
}

/// A server that uses one of the project's config files.
pub fn load_project_config(relative_path: &str) -> ServerBuilder {
    let module_path = get_module_path(ModuleBuild::Release).to_str().unwrap();
    let config = read_project_file(relative_path);
    ServerBuilder::from_program(get_server_path())
        .with_config(&config.replace("./target/release/libsafestr.so", module_path))
}

/// Runs the transcripts of a page on `server`, and returns the number of their lines.
pub fn assert_transcripts(server: &Server, page_path: &str) -> usize {
    let page = read_project_file(page_path);
    let lines: Vec<_> =
        extract_code_blocks(&page, "console").into_iter().flat_map(str::lines).collect();
    let (mut session, mut observer) = (CliSession::start(server), server.connect());
    if page_path == "docs/lab.md" {
        observer.assert_replies(crate::lab::ADMIN_LOGIN_COMMAND);
    }
    let start_time = Instant::now();
    let is_output_line = |line: &str| !line.starts_with("> ") && line != DELAY_MARKER;
    for step in lines.chunk_by(|_, line| is_output_line(line)) {
        let (input, patterns) = step.split_first().unwrap();
        let actual_lines = match input.strip_prefix("> ") {
            Some(command) => session.run_command(command),
            None => {
                assert_eq!(*input, DELAY_MARKER, "{page_path}");
                sleep_ms(1_000);
                observer.wait_until_idle();
                Vec::new()
            }
        };
        let elapsed_seconds = start_time.elapsed().as_secs() as i64 + 1;
        let is_output_expected = matches_output(&actual_lines, patterns)
            || (input.starts_with("> TTL ")
                && matches_ttl_output(&actual_lines, patterns, elapsed_seconds));
        let [actual, expected] = [actual_lines.join("\n"), patterns.join("\n")];
        assert!(
            is_output_expected,
            "{page_path}: {input}\nactual:\n{actual}\nexpected:\n{expected}"
        );
    }
    lines.len()
}

#[test]
fn transcripts_match_the_server_output() {
    let entries = fs::read_dir(get_project_path("docs")).unwrap();
    let page_paths = entries
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()))
        .chain(["README.md".into()]);
    let assert_page_transcripts = |page_path: String| {
        let builder = match &*page_path {
            "README.md" | "docs/install.md" => load_project_config("redis.conf.example"),
            "docs/lab.md" => load_project_config("contrib/lab.conf"),
            _ => ServerBuilder::with_rules(""),
        };
        assert_transcripts(&builder.start(), &page_path)
    };
    let line_count: usize = page_paths.map(assert_page_transcripts).sum();
    assert!(line_count > 200, "the transcripts have only {line_count} lines");
}

#[test]
fn documented_rules_parse() {
    let (_server, mut client) = Server::start_with_rules("");
    let pages = read_project_file("docs/rules.md") + &read_project_file("docs/recipes.md");
    let blocks = extract_code_blocks(&pages, "rules");
    assert!(blocks.len() > 5);
    for block in blocks {
        assert_eq!(client.run_args(&["SAFE.POLICY", "LOAD", block]).to_string(), "OK", "{block}");
    }
}

#[test]
fn recipes_cover_the_keys_that_their_frameworks_write() {
    let (_server, mut client) = Server::start_with_rules("");
    let recipes = read_project_file("docs/recipes.md");
    for (framework, key, mode) in [
        ("Django", ":1:django.contrib.sessions.cachex7", "repair"),
        ("Django", ":1:views.decorators.cache.cache_page..GET.0f3a", "repair"),
        ("Rails", "cache:views/home", "repair"),
        ("Rails", "rack:session:2::9f86d081884c7d659a2feaa0c55ad015", "repair"),
        ("Rails", "session:2::9f86d081884c7d659a2feaa0c55ad015", "repair"),
        ("Laravel", "laravel_database_laravel_cache:65a1f2:standard_ref", "repair"),
        ("Laravel", "laravel_database_laravel_cache:users", "audit"),
        ("Laravel", "laravel-database-laravel-cache-users", "audit"),
        ("Laravel", "laravel-database-laravel-cache-illuminate:queue:restart", "exempt"),
        ("Laravel", "laravel_database_laravel_cache:tag:people:key", "exempt"),
        ("Laravel", "laravel_database_laravel_cache:lock:order:7", "exempt"),
        ("Laravel", "laravel_database_laravel_cache:import_lock", "exempt"),
        ("Laravel", "laravel_database_laravel_cache:cms_block_12", "audit"),
        ("Spring Session", "spring:session:sessions:expires:33fdd1b6", "repair"),
        ("express-session", "sess:ebYVyRwM2L2p5L4d", "repair"),
        ("Queues", "celery-task-meta-33fdd1b6", "repair"),
    ] {
        let section = recipes.split_once(&format!("## {framework}\n")).unwrap().1;
        client.run_args(&["SAFE.POLICY", "LOAD", extract_code_blocks(section, "rules")[0]]);
        assert_eq!(
            client.run_args(&["STR.INSPECT", key]).get_field("mode").to_text(),
            mode,
            "{key}"
        );
    }
}

#[test]
fn recipes_expire_no_queue_counter_or_revocation() {
    let (_server, mut client) = Server::start_with_rules("");
    for block in extract_code_blocks(&read_project_file("docs/recipes.md"), "rules") {
        assert_eq!(client.run_args(&["SAFE.POLICY", "LOAD", block]).to_string(), "OK");
        for key in [
            "bull:mail:id",
            "{shop}:mail:id",
            "rq:suspended",
            "revoked:33fdd1b6",
            ":1:revoked:33fdd1b6",
            "cache:jwt_denylist/33fdd1b6",
            "laravel_database_laravel_cache:0f3a65a1f2:33fdd1b6",
        ] {
            let mode = client.run_args(&["STR.INSPECT", key]).get_field("mode").to_string();
            assert!(!mode.contains("repair") && !mode.contains("reject"), "{key} under {block}");
        }
    }
}

#[test]
fn documented_acl_grant_equals_the_tested_grant() {
    for path in ["docs/install.md", "docs/production.md", "contrib/lab.conf"] {
        assert!(read_project_file(path).contains(MODULE_ACL_GRANT), "{path}");
    }
}

#[test]
fn every_info_field_is_documented() {
    let (_server, mut client) = Server::start_with_rules("");
    let (info, page) =
        (client.run_command("INFO safestr").to_text(), read_project_file("docs/monitoring.md"));
    let fields = info.lines().filter_map(|line| line.strip_prefix("safestr_")?.split_once(':'));
    let checked_fields =
        fields.map(|(name, _)| assert!(page.contains(&format!("`{name}`")), "{name}"));
    assert!(checked_fields.count() > 10);
}
