//! Runs the tool, and creates the keys and files that its tests share.

use std::io::Write;
use std::process::{Child, Command, Stdio};

use safestr_testkit::*;
use serde_json::Value as Json;
use tempfile::NamedTempFile;

/// The number of keys that [`populate_sample_keys`] creates, and of those without a TTL.
pub const SAMPLE_KEY_COUNT: u64 = 702;
pub const SAMPLE_PERSISTENT_COUNT: u64 = 502;

pub struct CliCommand(Command);

/// Dropping this value kills the process.
pub struct CliProcess(Option<Child>);

#[derive(Debug)]
pub struct CliOutput {
    pub exit_code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub fn create_cli_command(arguments: &[&str]) -> CliCommand {
    create_wrapped_cli_command(&[], arguments)
}

/// Runs the tool under `wrapper`, a command such as `nohup` that replaces itself with the tool.
pub fn create_wrapped_cli_command(wrapper: &[&str], arguments: &[&str]) -> CliCommand {
    let command_line = [wrapper, &[env!("CARGO_BIN_EXE_safestr")], arguments].concat();
    let mut command = Command::new(command_line[0]);
    command.args(&command_line[1..]).env_remove("REDISCLI_AUTH");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    CliCommand(command)
}

#[track_caller]
pub fn run_json_audit(source: &str, options: &[&str]) -> Json {
    create_cli_command(&[&["audit", source, "--json"], options].concat()).run().parse_json()
}

impl CliCommand {
    pub fn with_env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn with_stdin(mut self, input: impl Into<Stdio>) -> Self {
        self.0.stdin(input);
        self
    }

    pub fn start(mut self) -> CliProcess {
        CliProcess(Some(self.0.spawn().unwrap()))
    }

    /// Sends `SIGSTOP` as soon as `should_suspend` holds on `server`. Lockstep keeps a tool with a
    /// `--rate` from finishing first.
    pub fn start_and_suspend(
        self,
        server: &Server,
        should_suspend: impl Fn(&mut Client) -> bool,
    ) -> CliProcess {
        server.connect().run_in_lockstep(|client| {
            let process = self.start();
            wait_until("the tool is to be suspended", || should_suspend(client));
            process.send_signal("STOP");
            process
        })
    }

    pub fn run(self) -> CliOutput {
        self.start().wait_for_exit()
    }
}

impl CliProcess {
    pub fn send_signal(&self, signal_name: &str) {
        assert!(send_signal(self.0.as_ref().unwrap().id(), signal_name));
    }

    pub fn list_open_files(&self) -> Vec<std::path::PathBuf> {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.0.as_ref().unwrap().id()));
        descriptors.unwrap().flatten().flat_map(|entry| std::fs::read_link(entry.path())).collect()
    }

    pub fn resume_until_exit(self) -> CliOutput {
        self.send_signal("CONT");
        self.wait_for_exit()
    }

    pub fn wait_for_exit(mut self) -> CliOutput {
        let output = self.0.take().unwrap().wait_with_output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        CliOutput { exit_code: output.status.code(), stdout, stderr }
    }
}

impl Drop for CliProcess {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

impl CliOutput {
    /// In `stdout` and `stderr`, `…` matches any text.
    #[track_caller]
    pub fn assert_output(&self, exit_code: i32, stdout: &str, stderr: &str) -> &Self {
        let is_output_expected = matches_pattern(self.stdout.trim_end(), stdout)
            && matches_pattern(self.stderr.trim_end(), stderr);
        assert!(
            self.exit_code == Some(exit_code) && is_output_expected,
            "{:?}\n{}\n{}",
            self.exit_code,
            self.stdout,
            self.stderr
        );
        self
    }

    /// Asserts exit code 2, no output, and one error line that contains `cause`.
    #[track_caller]
    pub fn assert_error(&self, cause: &str) -> &Self {
        assert_eq!(
            self.assert_output(2, "", &format!("safestr: …{cause}…")).stderr.lines().count(),
            1
        );
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> Json {
        serde_json::from_str(&self.assert_output(0, "…", "").stdout).unwrap()
    }
}

pub struct TextFile(NamedTempFile);

impl TextFile {
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(text.as_ref()).unwrap();
        Self(file)
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn read_text(&self) -> String {
        std::fs::read_to_string(self.path()).unwrap()
    }
}

/// Sessions, some of which lost their TTL, and data that must not expire.
pub fn populate_sample_keys(client: &mut Client) {
    client.populate_keys(300, "SET sess:1% 0123456789012345678901234567890123456789");
    client
        .populate_keys(200, "SET sess:2% v EX 1800")
        .populate_keys(200, "HSET user:%:profile name ann");
    client.populate_keys(1_000, "RPUSH jobs %").assert_replies("SET schema_version v7");
}

pub fn start_with_sample_keys(builder: ServerBuilder) -> (Server, Client) {
    let (server, mut client) = builder.start_and_connect();
    populate_sample_keys(&mut client);
    (server, client)
}

/// Returns the path of the file.
pub fn save_snapshot(server: &Server) -> String {
    server.connect().assert_replies("SAVE");
    server.get_file_path("dump.rdb").to_str().unwrap().into()
}

pub fn get_key_counts(report: &Json) -> [u64; 2] {
    ["keys", "persistent"].map(|field| report[field].as_u64().unwrap())
}

#[track_caller]
pub fn find_unruled_shape<'a>(report: &'a Json, pattern: &str) -> &'a Json {
    let shape =
        report["unruled"].as_array().unwrap().iter().find(|shape| shape["pattern"] == pattern);
    shape.unwrap_or_else(|| panic!("no {pattern} in {report:#}"))
}

pub fn get_notes(report: &Json) -> String {
    report["notes"].to_string()
}

/// Starts an audit under `wrapper`, and suspends it after its first `SCAN`.
pub fn start_suspended_audit(server: &Server, wrapper: &[&str]) -> CliProcess {
    server.connect().assert_replies("CONFIG RESETSTAT");
    create_wrapped_cli_command(wrapper, &["audit", &server.get_url(), "--rate", "500"])
        .start_and_suspend(server, |client| {
            client.get_info_field("commandstats", "cmdstat_scan").is_some()
        })
}
