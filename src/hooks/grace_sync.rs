//! Transfers keys in grace to a node that missed their write: a replica, or this one restarted.

use std::cell::RefCell;

use safestr_core::keyspace::Keyspace;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Db;
use safestr_journal::KeysInGrace;

use super::engine::with_engine;
use crate::error::Result;
use crate::host::{Ctx, Global, SERVER};
use crate::journal::get_journal;

/// The prefix of the `PING` argument that sends a key to replicas. The database, a space and the
/// key's name follow.
pub const PREFIX: &[u8] = b"safestr-grace ";

/// The keys that were in grace at the last shutdown, until the data has been loaded.
static SAVED_KEYS: Global<RefCell<Option<KeysInGrace>>> = Global::new(RefCell::new(None));

pub(super) fn replicate_key(ctx: &mut Ctx, db: Db, name: &[u8]) {
    if ctx.may_replicate() && SERVER.has_command(Builtin::Ping) && !ctx.is_exporting_on_valkey() {
        ctx.select_db_0().replicate_ping(&[PREFIX, format!("{db} ").as_bytes(), name].concat());
    }
}

/// `message` is the part after [`PREFIX`].
pub fn receive_key(ctx: &mut Ctx, message: &[u8]) -> Result<()> {
    let mut parts = message.splitn(2, |&byte| byte == b' ');
    let db = parts.next().and_then(|db| str::from_utf8(db).ok()?.parse().ok());
    let Some((db, name)) = db.zip(parts.next()) else { return Ok(()) };
    with_engine(ctx, |engine, ctx| engine.add_key_in_grace(ctx, db, name))
}

/// Without an AOF, the data on disk has the writes in grace only if no change is unsaved. Otherwise
/// the snapshot may hold an older key of the same name.
pub(super) fn get_keys_to_save(ctx: &mut Ctx) -> KeysInGrace {
    let is_dataset_saved = ctx.has_aof() || ctx.count_unsaved_changes() == 0;
    let hashes = with_engine(ctx, |engine, ctx| engine.suspend_keys(ctx)).ok();
    let hashes = hashes.filter(|_| is_dataset_saved).unwrap_or_default();
    KeysInGrace { hashes, persistent_key_count: Some(count_persistent_keys(ctx)) }
}

pub(super) fn open_journal(ctx: &Ctx, directory: std::path::PathBuf) {
    SAVED_KEYS.get(ctx).replace(Some(get_journal(ctx).open_directory(directory)));
}

/// Queues the saved keys, unless the loaded data differs from that at shutdown, as a backup does.
pub(super) fn resume_saved_keys(ctx: &mut Ctx) {
    if let Some(KeysInGrace { hashes, persistent_key_count }) = SAVED_KEYS.get(ctx).take()
        && !hashes.is_empty()
        && persistent_key_count.is_none_or(|count| count == count_persistent_keys(ctx))
    {
        _ = with_engine(ctx, |engine, ctx| engine.resume_keys(ctx, hashes));
    }
}

/// Unlike the number of all keys, this does not change while the server is down.
fn count_persistent_keys(ctx: &mut Ctx) -> u64 {
    let key_count: u64 = ctx.list_databases().iter().map(|(_, key_count)| key_count).sum();
    key_count.saturating_sub(ctx.sum_db_field("expires"))
}
