//! Changes deadlines atomically: a key whose deadline is no longer the expected one stays as it is.
//!
//! | Method | Used | Also checks the type |
//! |---|---|---|
//! | a script | wherever scripts are allowed | yes |
//! | `PEXPIREAT … NX` | otherwise, for a key without a TTL | no |
//! | `WATCH` and `MULTI` | otherwise | yes |

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use redis::{Value, cmd};
use safestr_core::types::{KeyType, Millis};

use super::capabilities::{self, COMPARE_AND_SET_COMMANDS, Capabilities};
use super::reader::{self, KeyFields, KeyReader};
use super::{Gaps, check_key_reply};
use crate::server::cluster::compute_slot;
use crate::server::node::{Batch, Node};

/// A script or a transaction with this many keys blocks the server for under a millisecond.
const MAX_GROUP_KEY_COUNT: usize = 128;
const MAX_TRANSACTION_ATTEMPTS: usize = 10;
/// A server's `timeout` would close a connection that has nothing to write.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(500);

pub struct DeadlineChange {
    pub name: Vec<u8>,
    /// With `Other`, the type is not checked.
    pub key_type: KeyType,
    pub expected: Option<Millis>,
    pub new: Option<Millis>,
}

pub struct Writer {
    pub capabilities: Capabilities,
    pub changed_count: u64,
    pub gaps: Gaps,
    node: Node,
    is_cluster: bool,
    /// The server applies one page of changes while the tool prepares the next.
    pending_reply_count: usize,
    last_ping_time: Instant,
}

impl Writer {
    pub(super) fn new(mut node: Node, is_cluster: bool) -> Result<Self> {
        node.run_optional_query::<()>(cmd("CLIENT").arg("NO-TOUCH").arg("ON"))?;
        Ok(Self {
            capabilities: Capabilities::probe_node(&mut node)?,
            changed_count: 0,
            gaps: Gaps::new(),
            node,
            is_cluster,
            pending_reply_count: 0,
            last_ping_time: Instant::now(),
        })
    }

    /// Waits for the pending changes, and returns the connection for other commands.
    pub fn get_node(&mut self) -> Result<(&mut Node, &mut Gaps)> {
        let mut result = Ok(());
        for _ in 0..std::mem::take(&mut self.pending_reply_count) {
            let reply = self.node.receive_reply::<u64>()?;
            match check_key_reply(reply, "a change of TTLs", &mut self.gaps) {
                Ok(changed_count) => self.changed_count += changed_count.unwrap_or(0),
                Err(error) => result = result.and(Err(error)),
            }
        }
        result.map(|()| (&mut self.node, &mut self.gaps))
    }

    /// `arguments` follow the key.
    pub fn is_command_allowed(&mut self, name: &str, arguments: &[&str]) -> Result<bool> {
        capabilities::is_command_allowed(self.get_node()?.0, name, arguments)
    }

    /// Returns for each hash whether it may have a field with a TTL.
    pub fn find_field_ttls(&mut self, names: &[&[u8]]) -> Result<Vec<bool>> {
        let (node, gaps) = self.get_node()?;
        reader::find_field_ttls(node, names, gaps)
    }

    pub(super) fn send_keepalive(&mut self) -> Result<()> {
        if self.last_ping_time.elapsed() >= KEEPALIVE_INTERVAL {
            _ = self.get_node()?.0.try_query::<()>(&cmd("PING"))?;
            self.last_ping_time = Instant::now();
        }
        Ok(())
    }

    /// `changed_count` includes `changes` after the next [`Self::get_node`].
    pub fn send_changes(&mut self, mut changes: Vec<DeadlineChange>) -> Result<()> {
        let (mut batch, mut command_count) = (Batch::default(), 0);
        if self.capabilities.script_hash.is_none() && self.capabilities.has_expire_nx {
            for change in changes.extract_if(.., |change| change.expected.is_none()) {
                let deadline = format_deadline(change.new);
                batch.add_command(&[b"PEXPIREAT", &change.name, deadline.as_bytes(), b"NX"]);
                command_count += 1;
            }
        }
        // The keys of a script or a transaction must share a slot.
        let is_cluster = self.is_cluster;
        let get_group = |change: &DeadlineChange| {
            (is_cluster.then(|| compute_slot(&change.name)), change.key_type)
        };
        changes.sort_by_cached_key(get_group);
        let groups = changes.chunk_by(|left, right| get_group(left) == get_group(right));
        for group in groups.flat_map(|group| group.chunks(MAX_GROUP_KEY_COUNT)) {
            match &self.capabilities.script_hash {
                Some(script_hash) => {
                    add_script_call(&mut batch, script_hash, group);
                    command_count += 1;
                }
                None => self.apply_in_transactions(group)?,
            }
        }
        self.get_node()?.0.send_batch(&batch)?;
        self.pending_reply_count = command_count;
        Ok(())
    }

    fn apply_in_transactions(&mut self, changes: &[DeadlineChange]) -> Result<()> {
        if !self.capabilities.has_transactions {
            self.gaps.insert(format!(
                "to change a key that has a TTL, allow {COMPARE_AND_SET_COMMANDS}"
            ));
            return Ok(());
        }
        if self.try_transaction(changes)? {
            return Ok(());
        }
        for change in changes.chunks(1) {
            let mut attempts = (0..MAX_TRANSACTION_ATTEMPTS).map(|_| self.try_transaction(change));
            if attempts.find(|result| !matches!(result, Ok(false))).transpose()?.is_none() {
                let gap =
                    "a key is written too often for WATCH: allow scripts, or run the command again";
                self.gaps.insert(gap.into());
            }
        }
        Ok(())
    }

    /// Returns false if a write to one of the keys aborted the transaction.
    fn try_transaction(&mut self, changes: &[DeadlineChange]) -> Result<bool> {
        let fields = KeyFields { key_type: true, idle_time: false };
        let reader = KeyReader { fields, has_expire_time: self.capabilities.has_expire_time };
        let (node, gaps) = self.get_node()?;
        let names: Vec<_> = changes.iter().map(|change| change.name.clone()).collect();
        if check_key_reply(node.try_query::<()>(cmd("WATCH").arg(&names))?, "WATCH", gaps)?
            .is_none()
        {
            return Ok(true);
        }
        let mut batch = Batch::default();
        reader.add_commands(&mut batch, &names);
        node.send_batch(&batch)?;
        let keys = reader.receive_keys(node, names, gaps)?;
        let is_key_unchanged = |change: &&DeadlineChange| {
            keys.iter().find(|key| key.name == change.name).is_some_and(|key| {
                key.deadline == change.expected
                    && [key.key_type, KeyType::Other].contains(&change.key_type)
            })
        };

        let (mut batch, mut command_count) = (Batch::default(), 1);
        batch.add_command(&[b"MULTI"]);
        for change in changes.iter().filter(is_key_unchanged) {
            match change.new {
                None => batch.add_command(&[b"PERSIST", &change.name]),
                new => batch.add_command(&[
                    b"PEXPIREAT",
                    &change.name,
                    format_deadline(new).as_bytes(),
                ]),
            }
            command_count += 1;
        }
        batch.add_command(&[b"EXEC"]);
        node.send_batch(&batch)?;
        for _ in 0..command_count {
            check_key_reply(node.receive_reply::<()>()?, "a change of TTLs", gaps)?;
        }
        let replies = match node.receive_reply::<Value>()? {
            // The error of the command that caused it is in `gaps`.
            Err(error) if error.code() == "EXECABORT" && !gaps.is_empty() => return Ok(true),
            reply => check_key_reply(reply, "EXEC", gaps)?,
        };
        let Some(Value::Array(replies)) = replies else { return Ok(replies.is_none()) };
        self.changed_count +=
            replies.iter().filter(|&reply| *reply == Value::Int(1)).count() as u64;
        if let Some(error) = replies.into_iter().find_map(|reply| reply.extract_error().err()) {
            bail!("the server refused a change of TTLs: {error}");
        }
        Ok(true)
    }
}

/// `changes` have one type.
fn add_script_call(batch: &mut Batch, script_hash: &[u8], changes: &[DeadlineChange]) {
    let type_name = Some(changes[0].key_type).filter(|&key_type| key_type != KeyType::Other);
    let deadlines = changes.iter().flat_map(|change| [change.expected, change.new]);
    let deadlines: Vec<_> = deadlines.map(format_deadline).collect();
    let key_count = changes.len().to_string();
    let mut args = vec![b"EVALSHA", script_hash, key_count.as_bytes()];
    args.extend(changes.iter().map(|change| &change.name[..]));
    args.push(type_name.map_or("", KeyType::name).as_bytes());
    args.extend(deadlines.iter().map(String::as_bytes));
    batch.add_command(&args);
}

fn format_deadline(deadline: Option<Millis>) -> String {
    deadline.map(|deadline| deadline.to_string()).unwrap_or_default()
}
