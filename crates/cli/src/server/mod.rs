//! Server access: addresses, authentication, connections and node discovery.

pub mod cluster;
pub mod identity;
pub mod login;
pub mod node;
pub mod replication;
mod sentinel;
mod sentinel_url;
mod tls;
pub mod topology;
pub mod transport;
