//! Loads an RDB file into a temporary redis-server, to measure its keys. Only this user can connect
//! to that server, and it saves nothing.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use safestr_core::audit::format::format_size;
use safestr_core::audit::{ScannedKey, add_name_to_usage};
use safestr_core::policy::rule::escape_bytes;
use safestr_rdb::Key;
use signal_hook::consts::SIGKILL;
use tempfile::TempDir;

use crate::audit::rate_limiter::{InterruptFlag, create_progress_bar};
use crate::audit::shard::usage_omits_names;
use crate::server::login::{self, Login};
use crate::server::node::{Batch, Node};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// The server rejects a snapshot with a database index beyond its `databases` setting.
const DATABASE_COUNT: &str = "4096";
const CORRUPTION_MESSAGES: [&str; 5] =
    ["Short read", "Unexpected EOF", "RDB checksum", "RDB CRC", "Internal error in RDB"];

#[derive(clap::Args)]
#[command(next_help_heading = "Snapshot")]
#[group(id = "snapshot")]
pub struct Options {
    /// Measure sizes by loading each file into this server, no older than the one that wrote it
    #[arg(long, value_name = "PROGRAM")]
    pub redis_server: Option<PathBuf>,
    /// Fail if that server uses more memory [default: 80% of what is available]
    #[arg(long, value_name = "MIB")]
    max_memory: Option<u32>,
}

pub struct TemporaryServer {
    node: Node,
    _process: ServerProcess,
}

/// Dropping it stops the server and removes its directory.
struct ServerProcess {
    login: Login,
    server: Child,
    directory: TempDir,
}

impl TemporaryServer {
    pub fn load(
        file: &Path,
        program: &Path,
        options: &Options,
        connection: &login::Options,
        interrupt: &InterruptFlag,
    ) -> Result<Self> {
        let memory_limit = options
            .max_memory
            .map_or_else(get_default_memory_limit, |memory_mib| u64::from(memory_mib) << 20);
        let mut process = ServerProcess::start(file, program, connection)?;
        (process.wait_until_loaded(fs::metadata(file)?.len(), memory_limit, interrupt))
            .with_context(|| format!("cannot load {}", file.display()))?;
        Ok(Self { node: Node::connect(&process.login)?, _process: process })
    }

    /// Sets `memory_bytes` of `keys`, which are in one database. A key that has expired since the
    /// snapshot is not on the server, and keeps its estimate.
    pub fn measure_keys(&mut self, keys: &mut [Key]) -> Result<()> {
        let Some(&Key { db, .. }) = keys.first() else { return Ok(()) };
        self.node.run_query::<()>(redis::cmd("SELECT").arg(db))?;
        let mut batch = Batch::default();
        for key in &*keys {
            batch.add_command(&[b"MEMORY", b"USAGE", key.name, b"SAMPLES", b"0"]);
        }
        self.node.send_batch(&batch)?;
        let omits_names = usage_omits_names(&self.node);
        for key in keys {
            let bytes = self.node.receive_reply()?.map_err(|error| error.into_error("MEMORY"))?;
            let &mut Key { name, key_type, deadline: ttl, length, .. } = key;
            let measured_key = ScannedKey { name, db, key_type, ttl, length, bytes };
            let bytes = if omits_names { add_name_to_usage(&measured_key) } else { bytes };
            key.memory_bytes = bytes.unwrap_or(key.memory_bytes);
        }
        Ok(())
    }
}

impl ServerProcess {
    fn start(file: &Path, program: &Path, connection: &login::Options) -> Result<Self> {
        let permissions = Permissions::from_mode(0o700);
        let directory =
            tempfile::Builder::new().prefix("safestr-").permissions(permissions).tempdir();
        let directory = directory.context("cannot make a temporary directory")?;
        // Even if the server did save, it would replace this link and not the file.
        symlink(fs::canonicalize(file)?, directory.path().join("dump.rdb"))?;
        let socket = directory.path().join("socket");
        let log = File::create(directory.path().join("log"))?;
        let login = Login::from_socket(socket.clone(), connection);
        let server = Command::new(program)
            .args(["--port", "0", "--save", "", "--appendonly", "no", "--loglevel", "warning"])
            .args(["--databases", DATABASE_COUNT, "--dbfilename", "dump.rdb", "--dir"])
            .arg(directory.path())
            .arg("--unixsocket")
            .arg(socket)
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot run {} to load the snapshot", program.display()))?;
        Ok(Self { login, server, directory })
    }

    fn wait_until_loaded(
        &mut self,
        file_len: u64,
        memory_limit: u64,
        interrupt: &InterruptFlag,
    ) -> Result<()> {
        let progress_bar = create_progress_bar("Loading {wide_bar} {bytes}, {eta} left", file_len);
        let mut node = None;
        loop {
            interrupt.fail_if_interrupted()?;
            if let Some(status) = self.server.try_wait()? {
                return Err(self.describe_exit(status));
            }
            // The server does not listen at first, and closes the connection if loading fails.
            node = node.or_else(|| Node::connect(&self.login).ok());
            if let Some(Ok(Some(info))) = node.as_mut().map(|node| node.get_info("default")) {
                let get_number =
                    |name: &str| info.get(name).and_then(|value| value.parse::<u64>().ok());
                if get_number("used_memory").is_some_and(|used_bytes| used_bytes > memory_limit) {
                    bail!(
                        "it needs more than the {} of memory that is allowed: raise \
                         --max-memory, or omit --redis-server",
                        format_size(memory_limit)
                    );
                }
                if get_number("loading") == Some(0) {
                    return Ok(());
                }
                progress_bar.set_position(get_number("loading_loaded_bytes").unwrap_or(0));
            } else {
                node = None;
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn describe_exit(&self, status: ExitStatus) -> anyhow::Error {
        let log = fs::read(self.directory.path().join("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let log_contains = |messages: &[&str]| messages.iter().any(|message| log.contains(message));
        if log_contains(&["Can't handle RDB format version", "Wrong signature"]) {
            anyhow!(
                "this redis-server does not know its format: name a server like the one that wrote \
                 it, or omit --redis-server"
            )
        } else if log_contains(&["module data I can't load", "AUX module data"]) {
            anyhow!("it has data of a module that redis-server has not loaded: omit --redis-server")
        } else if log_contains(&CORRUPTION_MESSAGES) {
            anyhow!("it is corrupt or truncated: run redis-check-rdb for details")
        } else if status.signal() == Some(SIGKILL) || log_contains(&["Out Of Memory"]) {
            anyhow!("redis-server was killed, most likely because it ran out of memory")
        } else {
            let last_line = log.lines().rfind(|line| !line.trim().is_empty()).unwrap_or_default();
            anyhow!("redis-server ended ({status}): {}", escape_bytes(last_line.as_bytes()))
        }
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // Both fail only if the process has already exited.
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

/// 80% of the available memory. The rest is for fragmentation and other processes.
fn get_default_memory_limit() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache is reclaimed on demand, so only its RSS counts as used.
    let container_memory =
        system.cgroup_limits().map(|limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container_memory.unwrap_or(u64::MAX)) / 5 * 4
}
