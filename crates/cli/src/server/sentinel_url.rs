//! The syntax of a `redis+sentinel://` URL.

use anyhow::{Context, Result, ensure};

use super::transport::Address;

const DEFAULT_PORT: u16 = 26_379;
const INVALID_URL_MESSAGE: &str = "that is not a Sentinel URL: write \
                           redis+sentinel://[user:password@]host:port[,host:port]/name[/db]";

#[derive(Clone, Debug, PartialEq)]
pub struct SentinelSet {
    pub addresses: Vec<Address>,
    /// The name under which the Sentinels monitor the primary.
    pub name: String,
}

impl SentinelSet {
    /// `None` for a URL with another scheme. The returned URL is the first Sentinel's, with the
    /// credentials and the database of `url`.
    pub fn parse_url(url: &str) -> Result<Option<(Self, String)>> {
        let Some((scheme, remaining_text)) = url.split_once("://") else { return Ok(None) };
        let scheme = scheme.to_ascii_lowercase();
        let Some(scheme) = scheme.strip_suffix("+sentinel") else { return Ok(None) };
        let (user_info, remaining_text) =
            remaining_text.split_at(remaining_text.rfind('@').map_or(0, |offset| offset + 1));
        let (hosts, path) = remaining_text.split_once('/').context(INVALID_URL_MESSAGE)?;
        let (name, db_suffix) = path.split_at(path.find(['/', '?']).unwrap_or(path.len()));
        ensure!(!name.is_empty(), INVALID_URL_MESSAGE);
        let addresses = hosts.split(',').map(parse_address).collect::<Option<_>>();
        let sentinels =
            Self { addresses: addresses.context(INVALID_URL_MESSAGE)?, name: name.into() };
        let first_host = hosts.split(',').next().unwrap_or_default();
        Ok(Some((sentinels, format!("{scheme}://{user_info}{first_host}{db_suffix}"))))
    }
}

/// Parses `host`, `host:port` or `[ipv6]:port`.
fn parse_address(text: &str) -> Option<Address> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, DEFAULT_PORT),
    };
    let host = host.trim_start_matches('[').trim_end_matches(']');
    (!host.is_empty()).then(|| Address::Tcp { host: host.into(), port })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_hosts_name_credentials_and_database() {
        let (sentinels, url) =
            SentinelSet::parse_url("rediss+sentinel://ann:p@w@a:1,[::1],b/main/3")
                .unwrap()
                .unwrap();
        let addresses: Vec<_> = sentinels.addresses.iter().map(Address::to_string).collect();
        assert_eq!(addresses, ["a:1", "::1:26379", "b:26379"]);
        assert_eq!((&*sentinels.name, &*url), ("main", "rediss://ann:p@w@a:1/3"));
        assert_eq!(SentinelSet::parse_url("redis://a").unwrap(), None);
        for url in ["a:1", "a:1/", "a:x/main", "a:1,/main"] {
            assert!(SentinelSet::parse_url(&format!("redis+sentinel://{url}")).is_err(), "{url}");
        }
    }
}
