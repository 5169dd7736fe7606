//! The client and the command that wrote a key.

use std::cell::OnceCell;
use std::rc::Rc;

use hashlink::LruCache;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::keyspace::{ClientId, ClientInfo, Keyspace};
use crate::syntax::token::PackedToken;

const MAX_CACHED_CLIENTS: usize = 1024;
const MAX_COMMANDS_PER_CLIENT: usize = 16;

#[derive(Debug)]
pub struct WriteSource {
    pub command: PackedToken,
    pub client: Option<Rc<ClientIdentity>>,
}

#[derive(Debug)]
pub struct ClientIdentity {
    id: u64,
    pub info: ClientInfo,
    listed_name: OnceCell<Option<Vec<u8>>>,
    service_hash: OnceCell<u64>,
}

/// Whether the command has been counted as `flagged`, which must happen once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlagStatus {
    No,
    Yes,
}

/// Lets all keys of one client and command share one `WriteSource`.
pub struct WriteSourceCache {
    sources_by_client: LruCache<ClientId, Vec<Rc<WriteSource>>>,
    /// A pipeline requests the same source many times consecutively.
    last_source: Option<(ClientId, Rc<WriteSource>)>,
}

impl Default for WriteSourceCache {
    fn default() -> Self {
        Self { sources_by_client: LruCache::new(MAX_CACHED_CLIENTS), last_source: None }
    }
}

impl WriteSourceCache {
    pub fn get_source(
        &mut self,
        keyspace: &mut impl Keyspace,
        id: ClientId,
        command: PackedToken,
    ) -> Rc<WriteSource> {
        if let Some((last_id, source)) = &self.last_source
            && (*last_id, source.command) == (id, command)
        {
            return source.clone();
        }
        let mut sources = self.sources_by_client.remove(&id).unwrap_or_default();
        let cached_source = sources.iter().find(|source| source.command == command).cloned();
        let source = cached_source.unwrap_or_else(|| {
            let client = match sources.first() {
                Some(other_source) => other_source.client.clone(),
                None => id.and_then(|id| ClientIdentity::from_id(keyspace, id)),
            };
            let source = Rc::new(WriteSource { command, client });
            sources.truncate(MAX_COMMANDS_PER_CLIENT - 1);
            sources.push(source.clone());
            source
        });
        self.sources_by_client.insert(id, sources);
        self.last_source = Some((id, source.clone()));
        source
    }

    /// Called when a client may get another user or name. Without an id, that is any client.
    pub fn invalidate_client(&mut self, id: ClientId) {
        self.last_source = None;
        match id {
            Some(_) => _ = self.sources_by_client.remove(&id),
            None => self.sources_by_client.clear(),
        }
    }
}

impl ClientIdentity {
    fn from_id(keyspace: &mut impl Keyspace, id: u64) -> Option<Rc<Self>> {
        let (listed_name, service_hash) = Default::default();
        Some(Rc::new(Self { id, info: keyspace.get_client(id)?, listed_name, service_hash }))
    }

    /// A hash of the user and of the client's name, or else its IP address. Querying a library's
    /// name changes the server's statistics, so it is deferred until the client has violated a
    /// rule.
    pub(super) fn get_service_hash(&self, keyspace: &mut impl Keyspace) -> u64 {
        *self.service_hash.get_or_init(|| {
            if self.info.name.is_none() {
                self.listed_name.get_or_init(|| keyspace.get_listed_name(self.id));
            }
            let address = &self.info.address;
            let ip = address.rsplit_once(':').map_or(&**address, |(ip, _)| ip);
            xxh3_64_with_seed(self.get_name().unwrap_or(ip.as_bytes()), xxh3_64(&self.info.user))
        })
    }

    pub fn get_name(&self) -> Option<&[u8]> {
        self.info.name.as_deref().or_else(|| self.listed_name.get()?.as_deref())
    }
}
