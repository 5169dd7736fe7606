//! A server's address and credentials, from a URL, the environment and the options.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use redis::{ConnectionAddr, ConnectionInfo, IntoConnectionInfo};
use safestr_core::types::Db;

use super::sentinel_url::SentinelSet;
use super::tls::{self, TlsConnector};
use super::transport::Address;

const INVALID_URL_MESSAGE: &str = "that is not a server's URL: write redis://[user:password@]host[:port], \
                           rediss://…, redis+sentinel://… or unix:///path";

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Options {
    /// Connect to this server only, not to its replicas or the rest of its cluster
    #[arg(long)]
    pub node_only: bool,
    #[command(flatten)]
    tls: tls::Options,
    /// Fail if a server sends no reply for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
}

/// Contains a password, so it has no `Debug`. Print its `address` instead.
#[derive(Clone)]
pub struct Login {
    /// With `sentinels`, that of the first.
    pub address: Address,
    pub(super) sentinels: Option<SentinelSet>,
    /// The database that the URL names, if it names one.
    pub db: Option<Db>,
    pub(super) credentials: Option<Credentials>,
    pub(super) tls: Option<TlsConnector>,
    pub(super) timeout: Duration,
}

#[derive(Clone)]
pub(super) struct Credentials {
    pub user: Option<String>,
    pub password: String,
}

impl Login {
    pub fn new(url: &str, options: &Options) -> Result<Self> {
        let env_password = std::env::var("REDISCLI_AUTH").ok().filter(|text| !text.is_empty());
        let (sentinels, first_url) = SentinelSet::parse_url(url)?.unzip();
        let (info, db) = parse_url(first_url.as_deref().unwrap_or(url))?;
        let (address, tls) = match info.addr().clone() {
            ConnectionAddr::TcpTls { host, port, insecure, .. } => {
                let insecure = insecure || options.tls.insecure;
                let connector =
                    TlsConnector::new(&host, &tls::Options { insecure, ..options.tls.clone() })?;
                (Address::Tcp { host, port }, Some(connector))
            }
            ConnectionAddr::Tcp(host, port) => (Address::Tcp { host, port }, None),
            ConnectionAddr::Unix(path) => (Address::Unix(path), None),
            _ => bail!(INVALID_URL_MESSAGE),
        };
        ensure!(
            tls.is_some() || options.tls == tls::Options::default(),
            "--cacert, --cert and --insecure need a URL that starts with rediss://"
        );
        let credentials = get_credentials(&info, env_password.as_deref());
        let timeout = Duration::from_secs(options.timeout);
        Ok(Self { address, sentinels, db, credentials, tls, timeout })
    }

    /// For a server that the tool has started, which has no password.
    pub fn from_socket(path: PathBuf, options: &Options) -> Self {
        let timeout = Duration::from_secs(options.timeout);
        Self {
            address: Address::Unix(path),
            sentinels: None,
            db: None,
            credentials: None,
            tls: None,
            timeout,
        }
    }

    /// The database that `--db` or the URL names.
    pub fn choose_db(&self, option_db: Option<Db>) -> Result<Option<Db>> {
        if let Some((option_db, url_db)) = option_db.zip(self.db)
            && option_db != url_db
        {
            bail!("--db {option_db} contradicts the URL, which names database {url_db}");
        }
        Ok(option_db.or(self.db))
    }

    /// Names the server in output, without the password. A Sentinel's primary has no fixed address.
    pub fn describe_server(&self) -> String {
        let describe_primary =
            |sentinels: &SentinelSet| format!("{}/{}", self.address, sentinels.name);
        self.sentinels.as_ref().map_or_else(|| self.address.to_string(), describe_primary)
    }

    /// The same credentials and TLS settings for another node.
    pub fn with_address(&self, address: Address) -> Self {
        Self { address, sentinels: None, ..self.clone() }
    }
}

/// No error quotes the URL, since any part of a mistyped one may be the password.
fn parse_url(text: &str) -> Result<(ConnectionInfo, Option<Db>)> {
    let (scheme, remaining_text) = text.split_once("://").context(INVALID_URL_MESSAGE)?;
    let is_socket = scheme.ends_with("unix");
    // Such a URL may parse, with the user for a host and the start of the password for a port.
    if !is_socket
        && remaining_text.split_once(['/', '?', '#']).is_some_and(|(_, tail)| tail.contains('@'))
    {
        bail!(
            "the URL's password contains a /, ? or #: write %2F, %3F or %23, or put the password in \
             REDISCLI_AUTH"
        );
    }
    let url = redis::parse_redis_url(text).context(INVALID_URL_MESSAGE)?;
    // As in redis-py, a `db` parameter takes precedence over the path.
    let db_parameter = url.query_pairs().find(|(name, _)| name == "db").map(|(_, value)| value);
    let db_path = Some(url.path().trim_matches('/')).filter(|path| !is_socket && !path.is_empty());
    let parse_db =
        |text: &str| text.parse().ok().filter(|&db: &Db| db >= 0).context(INVALID_URL_MESSAGE);
    let db = db_parameter.as_deref().or(db_path).map(parse_db).transpose()?;
    Ok((url.into_connection_info().ok().context(INVALID_URL_MESSAGE)?, db))
}

fn get_credentials(info: &ConnectionInfo, env_password: Option<&str>) -> Option<Credentials> {
    let settings = info.redis_settings();
    let (user, password) = match settings.password().or(env_password) {
        Some(password) => (settings.username(), password),
        // As in redis-cli, user information without a colon is the password.
        None => (None, settings.username()?),
    };
    Some(Credentials { user: user.map(String::from), password: password.into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_password_overrides_the_environment_password() {
        for (url, env_password, expected) in [
            ("redis://h", None, (None, None)),
            ("redis://h", Some("env"), (None, Some("env"))),
            ("redis://:p%2Fw@h", Some("env"), (None, Some("p/w"))),
            ("redis://pw@h", None, (None, Some("pw"))),
            ("redis://ann@h", Some("env"), (Some("ann"), Some("env"))),
            ("unix:///a@b?user=ann&pass=pw", None, (Some("ann"), Some("pw"))),
        ] {
            let credentials = get_credentials(&parse_url(url).unwrap().0, env_password);
            let user = credentials.as_ref().and_then(|credentials| credentials.user.as_deref());
            let password = credentials.as_ref().map(|credentials| &*credentials.password);
            assert_eq!((user, password), expected, "{url}");
        }
    }

    #[test]
    fn url_may_specify_a_database() {
        let get_db = |url| parse_url(url).unwrap().1;
        assert_eq!(
            ["redis://h/", "redis://h/0", "redis://h/3"].map(get_db),
            [None, Some(0), Some(3)]
        );
        assert_eq!([get_db("unix:///s"), get_db("unix:///s?db=2")], [None, Some(2)]);
        assert_eq!([get_db("redis://h?db=2"), get_db("redis://h/1?db=2")], [Some(2), Some(2)]);
    }

    #[test]
    fn error_for_an_invalid_url_does_not_quote_it() {
        for url in ["u:777@h", "http://u:777@h", "redis://u:777#x@h", "redis://u:777@h/x"] {
            let error = parse_url(url).unwrap_err().to_string();
            assert!(error.contains("URL") && !error.contains("777"), "{error}");
        }
    }
}
