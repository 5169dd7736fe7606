//! The harness of the server tests, the tool tests and the benchmark: it starts servers, sends
//! them commands, and compares the replies.

mod builder;
mod client;
mod cluster;
mod delay_proxy;
mod golden;
mod lockstep;
mod port;
mod project;
mod replication_stream;
mod reply;
mod server;
mod version;

use std::process::Command;
use std::time::{Duration, Instant};

pub use builder::ServerBuilder;
pub use client::{Client, split_args};
pub use cluster::{join_cluster, start_cluster, wait_until_cluster_is_up, wait_until_node_listed};
pub use delay_proxy::start_delay_proxy;
pub use golden::{assert_golden_transcript, assert_matches_golden};
pub use port::find_free_port;
pub use project::{
    ModuleBuild, build_c_library, create_cargo_command, get_module_path, get_project_path,
    get_redis_cli_path, get_server_path, get_target_directory, read_project_file,
};
pub use replication_stream::ReplicationStream;
pub use reply::{Reply, matches_pattern};
pub use server::Server;
pub use version::{ServerVersion, get_server_version};

/// The ACL rules that a user needs on servers where module commands have no ACL category.
pub const MODULE_ACL_GRANT: &str = "+safe.set +safe.route.set +safe.route.string \
    +safe.route.expire +str.inspect +delex +digest +msetex +increx +expiretime +pexpiretime";

/// Only a failing test waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL_MS: u64 = 5;

/// Polls `condition` until it holds, and panics with `description` after `WAIT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        sleep_ms(POLL_INTERVAL_MS);
    }
}

pub fn sleep_ms(duration_ms: u64) {
    std::thread::sleep(Duration::from_millis(duration_ms));
}

/// Sends a signal such as `TERM`, and returns whether the process exists.
pub fn send_signal(process_id: u32, signal_name: &str) -> bool {
    let script = format!("kill -{signal_name} {process_id}");
    Command::new("sh").args(["-c", &script]).status().is_ok_and(|status| status.success())
}

/// The peak resident memory of a process, or `None` once it has exited.
pub fn get_peak_memory_bytes(process_id: u32) -> Option<i64> {
    let status = std::fs::read_to_string(format!("/proc/{process_id}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(value.trim().trim_end_matches(" kB").parse::<i64>().ok()? << 10)
}
