//! The configuration of a test server, and the start of its process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Client, ModuleBuild, Server, get_module_path, get_server_path, get_server_version};

#[derive(Clone, Default)]
pub struct ServerBuilder {
    program: PathBuf,
    config: String,
    is_sentinel: bool,
    pub(crate) allows_panics: bool,
    environment: Vec<(&'static str, String)>,
    arguments: Vec<String>,
}

impl ServerBuilder {
    pub fn from_program(program: impl Into<PathBuf>) -> Self {
        Self { program: program.into(), ..Self::default() }
    }

    /// The server under test, without the module.
    pub fn without_module() -> Self {
        let builder =
            Self::from_program(get_server_path()).with_config("repl-diskless-sync-delay 0");
        if get_server_version().redis_version >= (7, 0) {
            builder.with_config("enable-debug-command yes\nenable-module-command yes")
        } else {
            builder
        }
    }

    /// The server under test, with the module and `rules` as its load arguments.
    pub fn with_rules(rules: &str) -> Self {
        Self::without_module().with_module(ModuleBuild::Release, rules)
    }

    /// Redis 8.8 without the module, which defines the behavior of the backported commands.
    pub fn for_reference_server() -> Self {
        let program = std::env::var_os("SAFESTR_REFERENCE");
        Self::from_program(program.expect("SAFESTR_REFERENCE must be Redis 8.8's redis-server"))
    }

    pub fn with_module(self, build: ModuleBuild, load_arguments: &str) -> Self {
        let module_path = get_module_path(build).display();
        self.with_config(&format!("loadmodule {module_path} {load_arguments}"))
    }

    /// Appends `lines` to the config file.
    pub fn with_config(mut self, lines: &str) -> Self {
        self.config += &format!("{lines}\n");
        self
    }

    /// Adds command-line arguments, which follow the config file.
    pub fn with_arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&argument| argument.into()));
        self
    }

    pub fn with_env(mut self, name: &'static str, value: &str) -> Self {
        self.environment.push((name, value.into()));
        self
    }

    pub fn with_sentinel_mode(self) -> Self {
        Self { is_sentinel: true, ..self }
    }

    /// By default, a panic in the server's log fails the test.
    pub fn allow_panics(self) -> Self {
        Self { allows_panics: true, ..self }
    }

    pub fn start(self) -> Server {
        self.try_start().unwrap_or_else(|log| panic!("the server did not start:\n{log}"))
    }

    pub fn start_and_connect(self) -> (Server, Client) {
        let server = self.start();
        let client = server.connect();
        (server, client)
    }

    /// The error is the server's log.
    pub fn try_start(self) -> Result<Server, String> {
        Server::try_start(self)
    }

    pub(crate) fn format_config(&self, directory: &Path, port: u16) -> String {
        let save_directive = if self.is_sentinel { "" } else { "save \"\"\n" };
        let (config, directory) = (&self.config, directory.display());
        format!("{save_directive}{config}bind 127.0.0.1\nport {port}\ndir {directory}\n")
    }

    /// `SAFESTR_WRAPPER` is a command to run the server under, such as valgrind.
    pub(crate) fn spawn_process(&self, directory: &Path) -> Child {
        let log_file =
            fs::File::options().create(true).append(true).open(directory.join("log")).unwrap();
        let wrapper = std::env::var("SAFESTR_WRAPPER").unwrap_or_default();
        let mut command_line = wrapper.split_whitespace().map(Path::new).chain([&*self.program]);
        Command::new(command_line.next().unwrap())
            .args(command_line)
            .arg(directory.join("redis.conf"))
            .args(&self.arguments)
            .args(self.is_sentinel.then_some("--sentinel"))
            .envs(self.environment.iter().cloned())
            .stdin(Stdio::null())
            .stdout(log_file.try_clone().unwrap())
            .stderr(log_file)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", self.program.display()))
    }
}
