//! Records each deadline of a client that equals one which a sweep may have given the same key, so
//! that undo skips it.

use std::borrow::Borrow;
use std::ops::Range;

use crate::expiry::jitter::JitterWindow;
use crate::expiry::undo_record::{ANY_DB, JournalEntry, Origin, UndoRecord};
use crate::keyspace::Keyspace;
use crate::syntax::expiry::ExpiryTime;
use crate::types::{Db, Millis};

const MAX_WINDOW_COUNT: usize = 32;
/// In a narrower window, most deadlines of clients would collide.
const MIN_WINDOW_WIDTH_MS: Millis = 1_000;
/// The server's clock for a command may differ from this module's by this much.
const COLLISION_TOLERANCE_MS: Millis = 2;

#[derive(Default)]
pub struct CollisionTracker {
    /// For each window width, the span of the deadlines that sweeps have set and that are in the
    /// future.
    spans: Vec<(Millis, Range<Millis>)>,
    /// Keys whose TTL an untracked command set. `check_unread_keys` reads their deadlines.
    unread_keys: Vec<(Db, Box<[u8]>)>,
}

impl CollisionTracker {
    #[inline]
    pub fn is_active(&self) -> bool {
        !self.spans.is_empty()
    }

    pub fn add_window(&mut self, window: JitterWindow) {
        let (width, Range { start, end }) = (window.get_width(), window.0);
        match self.spans.iter_mut().find(|(other_width, _)| *other_width == width) {
            Some((_, span)) => *span = start.min(span.start)..end.max(span.end),
            None if width < MIN_WINDOW_WIDTH_MS => {}
            None => self.spans.push((width, start..end)),
        }
        if self.spans.len() > MAX_WINDOW_COUNT {
            self.spans.remove(0);
        }
    }

    /// A client is setting this expiry on the key. `db` is `None` if it is unknown.
    #[cold]
    #[inline(never)]
    pub fn record_client_deadline(
        &mut self,
        keyspace: &mut impl Keyspace,
        db: Option<Db>,
        name: &[u8],
        time: ExpiryTime,
    ) {
        let now = keyspace.get_time();
        let earliest_deadline = time.get_deadline(now).saturating_sub(COLLISION_TOLERANCE_MS);
        let latest_deadline = earliest_deadline.saturating_add(2 * COLLISION_TOLERANCE_MS);
        self.spans.retain(|(_, span)| span.end > now);
        for (width, _) in self
            .spans
            .iter()
            .filter(|(_, span)| span.start <= latest_deadline && earliest_deadline < span.end)
        {
            let deadline =
                JitterWindow(earliest_deadline..earliest_deadline + width).choose_deadline(name);
            if deadline <= latest_deadline {
                let record = UndoRecord::new(
                    db.unwrap_or(ANY_DB),
                    name,
                    deadline,
                    UndoRecord::CLIENT_DEADLINE_SENTINEL,
                );
                keyspace.append_to_journal(JournalEntry {
                    record,
                    origin: Origin::Sweep,
                    retention_deadline: deadline,
                });
            }
        }
    }

    pub fn add_unread_key(&mut self, keyspace: &mut impl Keyspace, db: Db, name: &[u8]) {
        self.unread_keys.push((db, name.into()));
        keyspace.schedule_deferred_checks();
    }

    pub fn check_unread_keys<K: Keyspace>(&mut self, keyspace: &mut K) {
        for (db, bytes) in std::mem::take(&mut self.unread_keys) {
            let name = keyspace.create_name(&bytes);
            if let Some(deadline) = keyspace.get_key(db, name.borrow()).and_then(|key| key.deadline)
            {
                self.record_client_deadline(
                    keyspace,
                    Some(db),
                    &bytes,
                    ExpiryTime::Absolute(deadline),
                );
            }
        }
    }
}
