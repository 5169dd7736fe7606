//! A server process on a loopback port, with a temporary directory. Dropping it kills the process,
//! and prints its log if the test has failed.

use std::fs;
use std::path::PathBuf;
use std::process::Child;
use std::time::Instant;

use tempfile::TempDir;

use crate::port::CLUSTER_BUS_PORT_OFFSET;
use crate::{Client, ServerBuilder, find_free_port, send_signal, wait_until};

pub struct Server {
    pub port: u16,
    builder: ServerBuilder,
    directory: TempDir,
    process: Child,
    /// A restart keeps it, since the data survives.
    start_time: Instant,
}

impl Server {
    /// Starts a server with the module and `rules`, and connects to it.
    pub fn start_with_rules(rules: &str) -> (Self, Client) {
        ServerBuilder::with_rules(rules).start_and_connect()
    }

    pub(crate) fn try_start(builder: ServerBuilder) -> Result<Self, String> {
        let (directory, port) = (TempDir::new().unwrap(), find_free_port());
        let config = builder.format_config(directory.path(), port);
        fs::write(directory.path().join("redis.conf"), config).unwrap();
        let process = builder.spawn_process(directory.path());
        let mut server = Self { port, builder, directory, process, start_time: Instant::now() };
        if server.wait_until_ready() {
            return Ok(server);
        }
        // Another process can bind a port between `find_free_port` and the server's own bind.
        let log = server.read_log();
        let is_port_in_use = |port| log.contains(&format!("{port}: bind: Address already in use"));
        if is_port_in_use(port) || is_port_in_use(port + CLUSTER_BUS_PORT_OFFSET) {
            return Self::try_start(server.builder.clone());
        }
        Err(log)
    }

    pub fn connect(&self) -> Client {
        let mut client = Client::connect(self.port).expect("cannot connect to the server");
        client.dataset_start_time = self.start_time;
        client
    }

    /// Creates a user with `acl_rules` and the password `secret`, and connects as that user.
    pub fn connect_as_user(&self, user_name: &str, acl_rules: &str) -> Client {
        let mut client = self.connect();
        client.assert_replies(&format!(
            "ACL SETUSER {user_name} reset on >secret {acl_rules}\nAUTH {user_name} secret"
        ));
        client
    }

    pub fn get_address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn get_url(&self) -> String {
        format!("redis://{}", self.get_address())
    }

    pub fn get_process_id(&self) -> u32 {
        self.process.id()
    }

    pub fn get_cluster_node_id(&self) -> String {
        self.connect().run_command("CLUSTER MYID").to_text()
    }

    /// The path of a file in the server's working directory.
    pub fn get_file_path(&self, file_name: &str) -> PathBuf {
        self.directory.path().join(file_name)
    }

    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.get_file_path("log")).unwrap()).into_owned()
    }

    pub fn get_journal_directory(&self) -> PathBuf {
        self.get_file_path(&format!("safestr-journal-{}", self.port))
    }

    /// The files of the undo journal, without its empty lock and marker files.
    pub fn list_journal_files(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.get_journal_directory()).into_iter().flatten();
        entries
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.metadata().is_ok_and(|metadata| metadata.len() > 0))
            .collect()
    }

    /// Stops the server with `SIGKILL`.
    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }

    /// Stops the server with `SIGTERM`, as a service manager does.
    pub fn terminate(&mut self) {
        assert!(send_signal(self.process.id(), "TERM"));
        assert!(self.process.wait().unwrap().success());
    }

    /// Kills the server, and starts it again with the same config file and data.
    pub fn restart(&mut self) -> Client {
        self.restart_with_config(|config| config)
    }

    /// As `restart`, but `edit_config` rewrites the config file first.
    pub fn restart_with_config(&mut self, edit_config: impl Fn(String) -> String) -> Client {
        self.kill();
        let config_path = self.get_file_path("redis.conf");
        fs::write(&config_path, edit_config(fs::read_to_string(&config_path).unwrap())).unwrap();
        self.process = self.builder.spawn_process(self.directory.path());
        assert!(self.wait_until_ready(), "the server did not restart");
        self.connect()
    }

    pub fn restart_without_module(&mut self) -> Client {
        self.restart_with_config(|config| config.replace("loadmodule", "# loadmodule"))
    }

    /// Makes this server a replica of `primary`, and waits for the synchronization.
    pub fn replicate_from(&self, primary: &Server) {
        self.connect().assert_replies(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
        self.wait_until_synced_with(primary);
    }

    pub fn wait_until_synced_with(&self, primary: &Server) {
        let (mut replica_client, mut primary_client) = (self.connect(), primary.connect());
        let get_offset =
            |client: &mut Client| client.get_info_field("replication", "master_repl_offset");
        wait_until("the replica has its primary's offset", || {
            let link_status = replica_client.get_info_field("replication", "master_link_status");
            link_status.as_deref() == Some("up")
                && get_offset(&mut replica_client) == get_offset(&mut primary_client)
        });
    }

    /// Returns `false` if the process exits instead.
    fn wait_until_ready(&mut self) -> bool {
        let mut is_server_ready = false;
        wait_until("the server is ready or has exited", || {
            is_server_ready = self.is_serving().unwrap_or(false);
            is_server_ready || self.process.try_wait().unwrap().is_some()
        });
        is_server_ready
    }

    /// Whether this server's own process answers on its port and has finished loading.
    fn is_serving(&self) -> redis::RedisResult<bool> {
        let mut client = Client::connect(self.port)?;
        let info = client.try_run_args(&["INFO", "server"])?;
        // A server with a password, or with `INFO` renamed, does not report its process id.
        let is_own_process = info.is_error()
            || info.to_text().contains(&format!("\nprocess_id:{}\r", self.process.id()));
        Ok(is_own_process && !client.try_run_args(&["PING"])?.matches_pattern("-LOADING…"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let log = self.read_log();
        if std::thread::panicking() {
            return eprintln!("--- log of the server on port {}\n{log}", self.port);
        }
        let has_panic = log.contains("internal error") && !self.builder.allows_panics;
        // Valgrind and the sanitizers start each line with `==`.
        let has_memory_error = log.lines().any(|line| line.starts_with("=="));
        let is_log_clean = !has_panic && !has_memory_error && !log.contains("BUG REPORT");
        assert!(is_log_clean, "the server's log has a panic, a memory error or a crash:\n{log}");
    }
}
