//! `check` and `diff`: a rules file, and the nodes that must have its rules.

pub mod diff;
pub mod file;
pub mod module;
pub mod policy_diff;

use anyhow::{Result, bail};

use crate::server::login::{Login, Options};
use crate::server::topology::{DiscoveryScope, Topology};

/// Connects to the nodes that `diff` and `apply` operate on.
pub fn connect_nodes(url: &str, options: &Options) -> Result<Topology> {
    let login = Login::new(url, options)?;
    if let Some(db) = login.db {
        bail!(
            "the URL names database {db}, but a server has one set of rules for all databases: \
             remove the database from the URL, and add the option 'db {db}' to each rule that \
             should apply only there"
        );
    }
    Topology::discover(&login, DiscoveryScope::AllNodes.apply_node_only(options.node_only))
}
