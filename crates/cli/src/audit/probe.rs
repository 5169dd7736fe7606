//! The metadata that needs separate commands: idle times, lengths and field TTLs.
//!
//! The last two read a key's value, which resets its idle time and so delays its eviction. They
//! are therefore skipped on a server without `CLIENT NO-TOUCH`.

use anyhow::Result;
use redis::cmd;
use safestr_core::audit::{Probe, ProbeResult};
use safestr_core::types::KeyType;

use super::notes::{Note, Notes};
use super::shard::{Shard, get_optional_reply, to_fatal_error};
use crate::server::node::{Batch, ErrorReply};

const HSCAN_COUNT: &[u8] = b"256";

/// It requests no size, because the scan has already returned those that are available.
pub struct PendingProbe {
    pub probe: Probe,
    pub result: ProbeResult,
    needs_idle_time: bool,
    /// No command reports whether a hash has a field TTL. So its fields are scanned, from this
    /// cursor, until one has.
    field_cursor: Option<Vec<u8>>,
}

/// Probes whose commands have been sent.
pub struct ProbeBatch {
    probes: Vec<PendingProbe>,
    stage: ProbeStage,
}

enum ProbeStage {
    /// `OBJECT` and `HSCAN`, as far as the shard supported them when they were sent.
    IdleTimesAndFields { has_idle_times: bool },
    /// `HPTTL` of the fields that `HSCAN` returned.
    FieldTtls,
}

impl PendingProbe {
    pub fn new(probe: Probe) -> Self {
        let field_cursor = probe.needs_field_ttl.then(|| b"0".into());
        let needs_idle_time = probe.needs_idle_time;
        Self { probe, result: ProbeResult::default(), needs_idle_time, field_cursor }
    }

    pub fn is_complete(&self) -> bool {
        !self.needs_idle_time && self.field_cursor.is_none()
    }
}

impl ProbeBatch {
    pub fn send_probes(shard: &mut Shard, mut probes: Vec<PendingProbe>) -> Result<Self> {
        let (mut batch, has_idle_times) = (Batch::default(), shard.supports_idle_time);
        for PendingProbe { probe, needs_idle_time, field_cursor, .. } in &mut probes {
            if *needs_idle_time && has_idle_times {
                batch.add_command(&[b"OBJECT", b"IDLETIME", &probe.name]);
                batch.add_command(&[b"OBJECT", b"REFCOUNT", &probe.name]);
            }
            field_cursor.take_if(|_| !shard.keyspace.has_field_ttls);
            if let Some(cursor) = field_cursor.as_ref().filter(|_| shard.has_no_touch) {
                batch.add_command(&[
                    b"HSCAN",
                    &probe.name,
                    cursor,
                    b"COUNT",
                    HSCAN_COUNT,
                    b"NOVALUES",
                ]);
            }
        }
        shard.node.send_batch(&batch)?;
        Ok(Self { probes, stage: ProbeStage::IdleTimesAndFields { has_idle_times } })
    }

    /// Whether it has sent further commands, whose replies must be read in their turn.
    pub fn is_pending(&self) -> bool {
        !self.probes.is_empty()
    }

    /// Returns the probes that have no pending command. Any that is not complete needs a new batch.
    pub fn receive_replies(
        &mut self,
        shard: &mut Shard,
        notes: &mut Notes,
    ) -> Result<Vec<PendingProbe>> {
        let mut probes = std::mem::take(&mut self.probes);
        let ProbeStage::IdleTimesAndFields { has_idle_times } = self.stage else {
            probes
                .iter_mut()
                .try_for_each(|pending_probe| receive_field_ttls(shard, pending_probe, notes))?;
            return Ok(probes);
        };
        let (mut batch, mut received_probes) = (Batch::default(), Vec::new());
        for mut pending_probe in probes {
            if std::mem::take(&mut pending_probe.needs_idle_time) && has_idle_times {
                pending_probe.result.idle_seconds = receive_idle_time(shard, notes)?;
            }
            let fields = receive_fields(shard, &mut pending_probe, notes)?;
            if fields.is_empty() {
                received_probes.push(pending_probe);
                continue;
            }
            let field_count = fields.len().to_string();
            let mut args =
                vec![b"HPTTL", &*pending_probe.probe.name, b"FIELDS", field_count.as_bytes()];
            args.extend(fields.iter().map(Vec::as_slice));
            batch.add_command(&args);
            self.probes.push(pending_probe);
        }
        self.stage = ProbeStage::FieldTtls;
        shard.node.send_batch(&batch)?;
        Ok(received_probes)
    }
}

/// A server may share one object among all keys that store the same small integer. Its idle time
/// is ignored, because it could make a counter that is in use appear unused.
fn receive_idle_time(shard: &mut Shard, notes: &mut Notes) -> Result<Option<u64>> {
    let idle_seconds = get_optional_reply(shard.node.receive_reply()?, "OBJECT IDLETIME")?;
    let refcount = get_optional_reply(shard.node.receive_reply()?, "OBJECT REFCOUNT")?;
    if idle_seconds.is_none() {
        shard.supports_idle_time = false;
        notes.insert(Note::NoIdleTimes);
    }
    let is_shared_integer = refcount.flatten() == Some(ProbeResult::SHARED_REFCOUNT);
    Ok(idle_seconds.flatten().filter(|_| !is_shared_integer))
}

/// Returns the next page of a hash's fields, and advances its cursor.
fn receive_fields(
    shard: &mut Shard,
    pending_probe: &mut PendingProbe,
    notes: &mut Notes,
) -> Result<Vec<Vec<u8>>> {
    if pending_probe.field_cursor.take().is_none() {
        return Ok(Vec::new());
    }
    if !shard.has_no_touch {
        record_unread_fields(pending_probe, notes);
        return Ok(Vec::new());
    }
    let reply = shard.node.receive_reply::<(Vec<u8>, _)>()?;
    let Some((cursor, fields)) = get_hash_reply(reply, pending_probe, notes)? else {
        return Ok(Vec::new());
    };
    pending_probe.field_cursor = (cursor != b"0").then_some(cursor);
    Ok(fields)
}

fn receive_field_ttls(
    shard: &mut Shard,
    pending_probe: &mut PendingProbe,
    notes: &mut Notes,
) -> Result<()> {
    let ttls = get_hash_reply::<Vec<i64>>(shard.node.receive_reply()?, pending_probe, notes)?;
    pending_probe.result.has_field_ttl = ttls.iter().flatten().any(|&ttl| ttl >= 0);
    if ttls.is_none() || pending_probe.result.has_field_ttl {
        pending_probe.field_cursor = None;
    }
    Ok(())
}

/// `None` if the key is no longer a hash, or the user may not read its fields.
fn get_hash_reply<T>(
    reply: Result<T, ErrorReply>,
    pending_probe: &mut PendingProbe,
    notes: &mut Notes,
) -> Result<Option<T>> {
    if reply.as_ref().is_err_and(|error| error.code() == "WRONGTYPE") {
        return Ok(None);
    }
    let value = get_optional_reply(reply, "HSCAN or HPTTL")?;
    if value.is_none() {
        record_unread_fields(pending_probe, notes);
    }
    Ok(value)
}

fn record_unread_fields(pending_probe: &mut PendingProbe, notes: &mut Notes) {
    pending_probe.result.has_unread_field_ttls = true;
    notes.insert(Note::NoFieldTtls);
}

/// Requests the byte count of each string and the element count of each collection. Call
/// [`receive_length`] for each key.
pub fn request_lengths<'a>(
    shard: &mut Shard,
    keys: impl IntoIterator<Item = (&'a [u8], KeyType)>,
) -> Result<()> {
    let mut batch = Batch::default();
    for (name, key_type) in keys {
        get_length_command(shard, key_type)
            .inspect(|command| batch.add_command(&[command.as_bytes(), name]));
    }
    shard.node.send_batch(&batch)
}

pub fn receive_length(shard: &mut Shard, key_type: KeyType) -> Result<Option<u64>> {
    let Some(command) = get_length_command(shard, key_type) else { return Ok(None) };
    match shard.node.receive_reply()? {
        Err(error) if error.code() == "WRONGTYPE" => Ok(None),
        reply => get_optional_reply(reply, command),
    }
}

pub fn has_key(shard: &mut Shard, name: &[u8]) -> Result<bool> {
    match shard.node.try_query::<String>(cmd("TYPE").arg(name))? {
        Ok(type_name) => Ok(type_name != "none"),
        Err(error) if error.code() == "MOVED" => Ok(false),
        Err(error) => Err(to_fatal_error(error, "TYPE")),
    }
}

fn get_length_command(shard: &Shard, key_type: KeyType) -> Option<&'static str> {
    match key_type {
        _ if !shard.has_no_touch => None,
        KeyType::String => Some("STRLEN"),
        KeyType::List => Some("LLEN"),
        KeyType::Set => Some("SCARD"),
        KeyType::ZSet => Some("ZCARD"),
        KeyType::Hash => Some("HLEN"),
        KeyType::Stream => Some("XLEN"),
        KeyType::Other => None,
    }
}
