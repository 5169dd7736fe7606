//! Runs the `safestr` binary against real servers: `redis-server` from the PATH, or the one in
//! `SAFESTR_SERVER`.

mod harness;
mod proxy;
mod sweeper;

mod advice;
mod audit;
mod backup;
mod baseline;
mod cluster;
mod compatible_servers;
mod connection;
mod help;
mod html_report;
mod install;
mod latency;
mod restricted_commands;
mod rules;
mod sentinel;
mod snapshot;
mod snapshot_contents;
mod status;
mod sweep;
mod sweep_faults;
mod sweep_guards;
mod tls;
mod topology;
mod undo;
mod undo_cluster;
