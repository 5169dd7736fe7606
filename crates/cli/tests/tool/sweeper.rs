//! Runs `sweep` and `undo` with a state directory of their own.

use std::fs;
use std::path::PathBuf;

use safestr_testkit::*;
use tempfile::TempDir;

use crate::harness::*;

pub const RULES: &str = "k:* repair ttl 1h sweep";

pub struct Sweeper {
    state_directory: TempDir,
    /// The command that the tool runs under.
    pub wrapper: Vec<&'static str>,
}

impl Sweeper {
    pub fn new(rules: &str) -> Self {
        let sweeper = Self { state_directory: TempDir::new().unwrap(), wrapper: Vec::new() };
        sweeper.set_rules(rules);
        sweeper
    }

    pub fn set_rules(&self, rules: &str) {
        fs::write(self.get_path("ttl.rules"), rules).unwrap();
    }

    pub fn get_path(&self, name: &str) -> String {
        self.state_directory.path().join(name).to_str().unwrap().into()
    }

    /// The files of the default journal that have records.
    pub fn list_journal_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.get_path("safestr")).into_iter().flatten();
        let paths = entries.map(|entry| entry.unwrap().path());
        paths.filter(|path| path.metadata().is_ok_and(|metadata| metadata.len() > 0)).collect()
    }

    /// In `command_line`, spaces separate the arguments, and `$DIR` is the state directory.
    pub fn create_command(&self, command_line: &str) -> CliCommand {
        let directory = self.state_directory.path().to_str().unwrap();
        let command_line = command_line.replace("$DIR", directory);
        let arguments: Vec<_> = command_line.split_whitespace().collect();
        create_wrapped_cli_command(&self.wrapper, &arguments).with_env("XDG_STATE_HOME", directory)
    }

    pub fn create_sweep(&self, url: &str, options: &str) -> CliCommand {
        self.create_command(&format!("sweep $DIR/ttl.rules {url} {options}"))
    }

    pub fn run_sweep(&self, url: &str, options: &str) -> CliOutput {
        self.create_sweep(url, options).run()
    }

    /// Undoes every key, unless `options` has `--match`.
    pub fn run_undo(&self, url: &str, options: &str) -> CliOutput {
        let pattern = if options.contains("--match") { "" } else { "--match *" };
        self.create_command(&format!("undo {url} {pattern} {options}")).run()
    }

    /// Asserts a complete sweep, and returns `changed`.
    #[track_caller]
    pub fn sweep_keys(&self, url: &str, options: &str) -> i64 {
        let document = self.run_sweep(url, &format!("--yes --json {options}")).parse_json();
        document["changed"].as_i64().unwrap()
    }

    /// Asserts a complete undo, and returns `restored`.
    #[track_caller]
    pub fn undo_keys(&self, url: &str, options: &str) -> i64 {
        let document = self.run_undo(url, &format!("--yes --json {options}")).parse_json();
        assert_eq!(document["complete"], true);
        document["restored"].as_i64().unwrap()
    }

    /// Asserts that an undo restores `restored_count` keys, and is incomplete for `cause`.
    #[track_caller]
    pub fn assert_incomplete_undo(
        &self,
        url: &str,
        options: &str,
        restored_count: i64,
        cause: &str,
    ) {
        self.run_undo(url, &format!("--yes --json {options}")).assert_output(
            2,
            &format!("…\"restored\": {restored_count},…\"complete\": false…"),
            &format!("…{cause}…the undo is incomplete…"),
        );
    }

    /// Starts a sweep, and suspends it after its first change on `server`.
    pub fn start_suspended_sweep(&self, server: &Server) -> CliProcess {
        let initial_key_count = server.connect().count_persistent_keys();
        self.create_sweep(&server.get_url(), "--yes --rate 500")
            .start_and_suspend(server, |client| client.count_persistent_keys() < initial_key_count)
    }
}

/// Starts a server without the module, with `key_count` keys `k:<n>` that have no TTL.
pub fn start_leaking_server(key_count: usize) -> (Server, Client) {
    let (server, mut client) = ServerBuilder::without_module().start_and_connect();
    client.assert_replies(&format!("DEBUG POPULATE {key_count} k"));
    (server, client)
}

/// Creates the user of docs/tool.md with `extra_rules`, and returns its URL.
pub fn create_sweep_user(server: &Server, extra_rules: &str) -> String {
    let documentation = read_project_file("docs/tool.md");
    let grant = documentation.lines().find(|line| line.starts_with("ACL SETUSER sweeper")).unwrap();
    server.connect().assert_replies(&format!("ACL DELUSER sweeper\n{grant} {extra_rules}"));
    format!("redis://sweeper:secret@{}", server.get_address())
}

/// Moves `keys` with `MIGRATE`. The target sleeps meanwhile, which shifts their deadlines.
pub fn migrate_keys(source: &Server, target: &Server, keys: &[String]) {
    let mut target_client = target.connect();
    target_client.assert_replies("PING").send_command("DEBUG SLEEP 0.04");
    let command = format!("MIGRATE 127.0.0.1 {} \"\" 0 9000 KEYS {}", target.port, keys.join(" "));
    source.connect().assert_replies(&format!("{command} => OK"));
}
