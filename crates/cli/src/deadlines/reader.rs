//! Reads the metadata of keys, with commands that change no idle time.

use anyhow::Result;
use redis::Value;
use safestr_core::audit::ProbeResult;
use safestr_core::expiry::planner::KeyView;
use safestr_core::policy::duration::SECOND;
use safestr_core::types::{Db, KeyType, Millis};

use super::{Gaps, check_key_reply};
use crate::server::node::{Batch, ErrorReply, Node};

/// Without `PEXPIRETIME`, a deadline is `PTTL` plus `TIME`. That is exact if `TIME` shows the same
/// millisecond before and after a group of this many keys. Other keys are read again, singly.
const GROUP_KEY_COUNT: usize = 16;
const MAX_READ_ATTEMPTS: usize = 20;

/// What to read besides the deadline.
#[derive(Clone, Copy, Default)]
pub struct KeyFields {
    pub key_type: bool,
    pub idle_time: bool,
}

pub struct ScannedKey {
    pub name: Vec<u8>,
    /// `Other` unless it was read.
    pub key_type: KeyType,
    pub deadline: Option<Millis>,
    /// `None` unless it was read, and for a small integer that the server shares among keys.
    pub idle_time: Option<Millis>,
}

#[derive(Clone, Copy)]
pub struct KeyReader {
    pub fields: KeyFields,
    pub has_expire_time: bool,
}

impl ScannedKey {
    pub fn to_view(&self, db: Db) -> KeyView<'_> {
        let &Self { ref name, key_type, deadline, .. } = self;
        KeyView { db, name, key_type, deadline, has_field_ttl: false }
    }
}

impl KeyReader {
    pub fn add_commands(self, batch: &mut Batch, names: &[Vec<u8>]) {
        self.add_grouped_commands(batch, names, GROUP_KEY_COUNT);
    }

    /// Returns the keys that exist. No later command may be pending on `node`.
    pub fn receive_keys(
        self,
        node: &mut Node,
        mut names: Vec<Vec<u8>>,
        gaps: &mut Gaps,
    ) -> Result<Vec<ScannedKey>> {
        let mut keys = Vec::with_capacity(names.len());
        names = self.receive_groups(node, names, GROUP_KEY_COUNT, &mut keys, gaps)?;
        for _ in 0..MAX_READ_ATTEMPTS {
            if names.is_empty() {
                return Ok(keys);
            }
            let mut batch = Batch::default();
            self.add_grouped_commands(&mut batch, &names, 1);
            node.send_batch(&batch)?;
            names = self.receive_groups(node, names, 1, &mut keys, gaps)?;
        }
        if !names.is_empty() {
            gaps.insert(
                "the server is too slow to read a key's deadline with PTTL and TIME".into(),
            );
        }
        Ok(keys)
    }

    fn add_grouped_commands(self, batch: &mut Batch, names: &[Vec<u8>], group_len: usize) {
        let deadline_command: &[u8] = if self.has_expire_time { b"PEXPIRETIME" } else { b"PTTL" };
        let add_time_command = |batch: &mut Batch| {
            if !self.has_expire_time {
                batch.add_command(&[b"TIME"]);
            }
        };
        add_time_command(batch);
        for group in names.chunks(group_len) {
            for name in group {
                batch.add_command(&[deadline_command, name]);
                if self.fields.key_type {
                    batch.add_command(&[b"TYPE", name]);
                }
                if self.fields.idle_time {
                    batch.add_command(&[b"OBJECT", b"IDLETIME", name]);
                    batch.add_command(&[b"OBJECT", b"REFCOUNT", name]);
                }
            }
            add_time_command(batch);
        }
    }

    /// Returns the names of the keys whose deadline is not exact, and appends the others to `keys`.
    fn receive_groups(
        self,
        node: &mut Node,
        names: Vec<Vec<u8>>,
        group_len: usize,
        keys: &mut Vec<ScannedKey>,
        gaps: &mut Gaps,
    ) -> Result<Vec<Vec<u8>>> {
        let receive_base_time = |node: &mut Node| match self.has_expire_time {
            true => Ok(0),
            false => receive_time(node),
        };
        let (mut names, mut inexact_names) = (names.into_iter().peekable(), Vec::new());
        let mut base_time = receive_base_time(node)?;
        while names.peek().is_some() {
            let group_start = keys.len();
            for name in names.by_ref().take(group_len) {
                keys.extend(self.receive_key(node, name, base_time, gaps)?);
            }
            let earlier_time = std::mem::replace(&mut base_time, receive_base_time(node)?);
            if earlier_time != base_time {
                let inexact_keys = keys.extract_if(group_start.., |key| key.deadline.is_some());
                inexact_names.extend(inexact_keys.map(|key| key.name));
            }
        }
        Ok(inexact_names)
    }

    fn receive_key(
        self,
        node: &mut Node,
        name: Vec<u8>,
        base_time: Millis,
        gaps: &mut Gaps,
    ) -> Result<Option<ScannedKey>> {
        let time = check_key_reply(node.receive_reply::<Millis>()?, "PTTL or PEXPIRETIME", gaps)?;
        let deadline = time.filter(|&time| time >= 0).map(|time| time.saturating_add(base_time));
        let mut key = ScannedKey { name, key_type: KeyType::Other, deadline, idle_time: None };
        let mut key_exists = time.is_some_and(|time| time != -2);
        if self.fields.key_type {
            let type_name = check_key_reply(node.receive_reply::<String>()?, "TYPE", gaps)?;
            let type_name = type_name.filter(|type_name| type_name != "none");
            let has_type_name = |key_type: &KeyType| Some(key_type.name()) == type_name.as_deref();
            key.key_type = KeyType::ALL.into_iter().find(has_type_name).unwrap_or(KeyType::Other);
            key_exists &= type_name.is_some();
        }
        if self.fields.idle_time {
            let mut receive_number = |command| -> Result<Option<i64>> {
                Ok(check_key_reply(node.receive_reply()?, command, gaps)?.flatten())
            };
            let seconds = receive_number("OBJECT IDLETIME")?;
            let is_shared_integer =
                receive_number("OBJECT REFCOUNT")? == Some(ProbeResult::SHARED_REFCOUNT);
            key.idle_time = seconds.filter(|_| !is_shared_integer).map(|seconds| seconds * SECOND);
            key_exists &= seconds.is_some();
        }
        Ok(key_exists.then_some(key))
    }
}

/// Receives the reply to `TIME`.
pub fn receive_time(node: &mut Node) -> Result<Millis> {
    let reply = node.receive_reply::<(Millis, Millis)>()?;
    let (seconds, microseconds) = reply.map_err(|error| error.into_error("TIME"))?;
    Ok(seconds * SECOND + microseconds / 1_000)
}

/// Returns for each hash whether it may have a field with a TTL. No command reports that, so this
/// scans the fields, one page of each hash in a round trip, until it finds one.
pub fn find_field_ttls(node: &mut Node, names: &[&[u8]], gaps: &mut Gaps) -> Result<Vec<bool>> {
    // A hash that cannot be read to its end counts as having one.
    let mut results = vec![true; names.len()];
    let mut scans: Vec<_> = (0..names.len()).map(|index| (index, b"0".to_vec())).collect();
    let mut check_reply = |reply: Result<Value, ErrorReply>| match reply {
        Err(error) if error.code() == "WRONGTYPE" => Ok(None),
        reply => check_key_reply(reply, "HSCAN or HPTTL", gaps),
    };
    while !scans.is_empty() {
        let mut batch = Batch::default();
        for (index, cursor) in &scans {
            batch.add_command(&[b"HSCAN", names[*index], cursor, b"COUNT", b"256", b"NOVALUES"]);
        }
        node.send_batch(&batch)?;
        let (mut batch, mut pages) = (Batch::default(), Vec::new());
        for (index, _) in std::mem::take(&mut scans) {
            let Some(page) = check_reply(node.receive_reply()?)? else { continue };
            let (cursor, mut fields): (Vec<u8>, Vec<Vec<u8>>) = redis::from_redis_value(page)?;
            // A page may be empty, and HPTTL needs a field.
            fields.push(Vec::new());
            let field_count = fields.len().to_string();
            let mut args = vec![b"HPTTL", names[index], b"FIELDS", field_count.as_bytes()];
            args.extend(fields.iter().map(Vec::as_slice));
            batch.add_command(&args);
            pages.push((index, cursor));
        }
        node.send_batch(&batch)?;
        for (index, cursor) in pages {
            let Some(ttls) = check_reply(node.receive_reply()?)? else { continue };
            if redis::from_redis_value::<Vec<Millis>>(ttls)?.iter().all(|&ttl| ttl < 0) {
                results[index] = cursor != b"0";
                scans.extend(results[index].then_some((index, cursor)));
            }
        }
    }
    Ok(results)
}
