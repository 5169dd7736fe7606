//! The events that a server reports.

use std::ffi::CStr;

use crate::types::Db;

/// Which keyspace events the server can raise safely.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventSupport {
    Full,
    /// There is no `new` event, so an update in place looks like a creation.
    NoNewKeys,
    /// There are no generic events either, so `RENAME`, `PERSIST` and `EXPIRE` raise none.
    TypesOnly,
}

/// What a keyspace event means for a key's TTL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyEventType {
    /// The key is being created. It is incomplete, so it must not be opened.
    New,
    /// The key is being replaced, and must not be opened either.
    Overwritten,
    /// A command that creates or replaces the key has run.
    Stored,
    /// The key was renamed, moved, copied or restored, or its TTL was removed.
    GenericWrite,
    /// A command that updates the key in place, or else creates it, has run.
    Upserted,
    /// The key was updated in place.
    Updated,
    /// The event's name is unknown, as another module's is. Most such events are updates in place.
    Unknown,
    /// Before Redis 7.2, opening the key deletes it in mid-command if its new deadline has passed.
    TtlSet,
    Removed,
    /// The key's value is being replaced, by a command that may raise no other event.
    Unlinked,
}

pub struct KeyEvent<'a, N> {
    pub db: Db,
    pub key: &'a N,
    pub event_type: KeyEventType,
    /// Empty unless the server raised a keyspace event, or the key has expired.
    pub name: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
pub enum ServerEvent {
    /// One database was emptied, or all of them.
    Flushed(Option<Db>),
    Swapped(Db, Db),
    /// The data is about to be replaced from disk or from a primary.
    Loading,
    /// Keys were loaded from disk, a primary or another shard.
    KeysLoaded,
    Promoted,
}

impl KeyEventType {
    /// The most frequent events, which are compared before the length of a name is known.
    pub const COMMON_EVENTS: [(&CStr, Self); 5] = [
        (c"set", Self::Stored),
        (c"expire", Self::TtlSet),
        (c"incrby", Self::Upserted),
        (c"new", Self::New),
        (c"overwritten", Self::Overwritten),
    ];

    /// `None` for an event that is no write. Reading a stream can raise those of consumer groups.
    #[inline]
    pub fn parse_name(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"set" | b"sortstore" | b"sinterstore" | b"sunionstore" | b"sdiffstore"
            | b"zinterstore" | b"zunionstore" | b"zdiffstore" | b"zrangestore"
            | b"georadiusstore" | b"geosearchstore" => Self::Stored,
            b"expire" => Self::TtlSet,
            b"new" => Self::New,
            b"overwritten" => Self::Overwritten,
            b"rename_to" | b"move_to" | b"copy_to" | b"restore" | b"persist" | b"hpersist" => {
                Self::GenericWrite
            }
            b"del" | b"expired" | b"evicted" | b"rename_from" | b"move_from" => Self::Removed,
            b"incrby" | b"incrbyfloat" | b"append" | b"setrange" | b"setbit" | b"pfadd"
            | b"lpush" | b"rpush" | b"sadd" | b"zadd" | b"zincr" | b"hset" | b"hincrby"
            | b"hincrbyfloat" | b"xadd" | b"xgroup-create" => Self::Upserted,
            b"hexpired" | b"xclaim" | b"xautoclaim" => return None,
            _ if name.starts_with(b"xgroup-") => return None,
            b"lpop" | b"rpop" | b"linsert" | b"lset" | b"lrem" | b"ltrim" | b"srem" | b"spop"
            | b"zpopmin" | b"zpopmax" | b"hdel" | b"hexpire" | b"xdel" | b"xtrim" | b"xsetid" => {
                Self::Updated
            }
            _ if name.starts_with(b"zrem") => Self::Updated,
            _ => Self::Unknown,
        })
    }
}

impl ServerEvent {
    /// The database that now has the keys of `db`, or `None` if they were flushed.
    pub fn map_db(self, db: Db) -> Option<Db> {
        match self {
            Self::Flushed(flushed_db) => {
                flushed_db.is_some_and(|flushed_db| flushed_db != db).then_some(db)
            }
            Self::Swapped(first_db, second_db) if db == first_db || db == second_db => {
                Some(first_db + second_db - db)
            }
            _ => Some(db),
        }
    }
}
