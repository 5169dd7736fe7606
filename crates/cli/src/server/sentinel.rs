//! Finds a primary through the Sentinels in a `redis+sentinel://` URL.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::cmd;

use super::identity::Mode;
use super::login::{Credentials, Login};
use super::node::{Info, Node, PasswordRequired};
use super::replication::SyncState;
use super::sentinel_url::SentinelSet;
use super::transport::Address;

/// A Sentinel that does not answer within this time is skipped, unless it is the last.
const FALLBACK_TIMEOUT: Duration = Duration::from_secs(2);
const PASSWORD_VARIABLE: &str = "SAFESTR_SENTINEL_AUTH";

pub struct MonitoredReplica {
    pub address: Address,
    pub run_id: Option<String>,
}

impl SentinelSet {
    /// Asks each Sentinel in turn, until one names a server that is a primary. `login` has the
    /// credentials and TLS settings of the data nodes.
    pub fn find_primary(&self, login: &Login) -> Result<Address> {
        self.query_sentinels(login, |sentinel| {
            let mut command = cmd("SENTINEL");
            let reply: Option<(String, u16)> =
                sentinel.run_query(command.arg("GET-MASTER-ADDR-BY-NAME").arg(&self.name))?;
            let (host, port) = reply.context("it monitors no primary with the name in the URL")?;
            let address = Address::Tcp { host, port };
            let state = Node::connect(&login.with_address(address.clone()))
                .and_then(|mut node| SyncState::query(&mut node));
            let is_primary = matches!(
                state.with_context(|| address.to_string())?,
                SyncState::Primary | SyncState::RoleUnknown
            );
            ensure!(is_primary, "it names {address}, which is now a replica");
            Ok(address)
        })
    }

    /// Unlike the primary, a Sentinel also lists the replicas that are down.
    pub fn list_replicas(&self, login: &Login) -> Result<Vec<MonitoredReplica>> {
        let parse_replica = |mut fields: Info| {
            let (host, port) = (fields.remove("ip")?, fields.get("port")?.parse().ok()?);
            let run_id = fields.remove("runid").filter(|run_id| !run_id.is_empty());
            Some(MonitoredReplica { address: Address::Tcp { host, port }, run_id })
        };
        self.query_sentinels(login, |sentinel| {
            let entries: Vec<Info> =
                sentinel.run_query(cmd("SENTINEL").arg("REPLICAS").arg(&self.name))?;
            let replicas = entries.into_iter().map(parse_replica).collect::<Option<_>>();
            replicas.context("its reply to SENTINEL REPLICAS is malformed")
        })
    }

    /// Returns the first result of `query` that is not an error.
    fn query_sentinels<T>(
        &self,
        login: &Login,
        query: impl Fn(&mut Node) -> Result<T>,
    ) -> Result<T> {
        let mut errors = Vec::new();
        for (index, address) in self.addresses.iter().enumerate() {
            let mut login = login.with_address(address.clone());
            if index + 1 < self.addresses.len() {
                login.timeout = login.timeout.min(FALLBACK_TIMEOUT);
            }
            match connect_sentinel(login).and_then(|mut sentinel| query(&mut sentinel)) {
                Ok(value) => return Ok(value),
                Err(error) => errors.push(format!("Sentinel {address}: {error:#}")),
            }
        }
        Err(anyhow!(errors.join("; ")))
    }
}

/// A Sentinel often has no password even if the data nodes have one.
fn connect_sentinel(login: Login) -> Result<Node> {
    let own_password = std::env::var(PASSWORD_VARIABLE).ok().filter(|text| !text.is_empty());
    let own_credentials = own_password.map(|password| Credentials { user: None, password });
    let node = match Node::open_connection(&Login { credentials: None, ..login.clone() }) {
        Err(error) if error.is::<PasswordRequired>() => {
            let credentials = own_credentials.or(login.credentials.clone());
            Node::open_connection(&Login { credentials, ..login }).map_err(|error| {
                anyhow!("{error:#} (a Sentinel's own password goes in {PASSWORD_VARIABLE})")
            })
        }
        result => result,
    }?;
    if node.identity.mode.is_some_and(|mode| mode != Mode::Sentinel) {
        bail!("the server is not a Sentinel: use a redis:// URL");
    }
    Ok(node)
}
