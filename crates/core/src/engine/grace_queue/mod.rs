//! The queue of keys in grace.
//!
//! Most keys get their TTL from the very next command. So the newest key is stored separately, where
//! adding and removing it needs no hash and no page, and moves to the pages when another key follows.

mod paged_queue;

use std::rc::Rc;

use super::write_source::{FlagStatus, WriteSource};
use crate::types::{Db, Millis};
pub use paged_queue::PagedQueue;

const MAX_RETAINED_NAME_LEN: usize = 1 << 10;

/// Why a key is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// It is new, or has just lost its TTL.
    Created,
    /// It was written and violates its rule.
    Written,
    /// It got a TTL, which may be over `max`.
    TtlSet,
    /// It was updated in place under `renew`.
    Updated,
    /// `renew` extended its deadline on this node alone.
    Extended,
}

impl Cause {
    pub fn is_renewal(self) -> bool {
        matches!(self, Self::Updated | Self::Extended)
    }
}

#[derive(Clone, Debug)]
pub struct QueueEntry {
    /// When its grace began, by the grace clock.
    pub start: Millis,
    pub cause: Cause,
    pub source: Rc<WriteSource>,
    pub flag_status: FlagStatus,
}

/// A full queue evicts keys in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QueueClass {
    /// An `audit` rule covers it.
    Audited,
    /// It became due on a node that could not write.
    Overdue,
    Enforced,
}

/// The properties that the keys of one page share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageKey {
    pub db: Db,
    pub wait_ms: Millis,
    pub class: QueueClass,
}

#[derive(Default)]
pub struct GraceQueue {
    pages: PagedQueue,
    newest_entry: Option<(PageKey, QueueEntry)>,
    newest_name: Vec<u8>,
}

/// The clock truncates to milliseconds, so the elapsed time must exceed the wait, not equal it.
pub fn get_due_time(start: Millis, wait_ms: Millis) -> Millis {
    start + wait_ms + 1
}

impl GraceQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.newest_entry.is_none() && self.pages.is_empty()
    }

    pub fn len(&self) -> usize {
        self.pages.len() + usize::from(self.newest_entry.is_some())
    }

    pub fn count_keys(&self, class: QueueClass) -> usize {
        let newest_class = self.newest_entry.as_ref().map(|(page_key, _)| page_key.class);
        self.pages.count_keys(class) + usize::from(newest_class == Some(class))
    }

    pub fn bytes(&self) -> usize {
        self.pages.bytes() + self.newest_entry.as_ref().map_or(0, |_| self.newest_name.len())
    }

    #[inline]
    pub fn get_entry(&mut self, db: Db, name: &[u8]) -> Option<(PageKey, &mut QueueEntry)> {
        if self.is_newest_key(Some(db), name) {
            return self.newest_entry.as_mut().map(|(page_key, entry)| (*page_key, entry));
        }
        self.pages.get_entry(db, name)
    }

    /// `None` matches any database.
    pub fn contains_key(&self, db: Option<Db>, name: &[u8]) -> bool {
        self.is_newest_key(db, name) || self.pages.contains_key(db, name)
    }

    /// Each database in which `name` is queued, with the cause.
    pub fn find_entries(&self, name: &[u8]) -> impl Iterator<Item = (Db, Cause)> {
        let newest_entry = self.newest_entry.iter().filter(move |_| self.newest_name == name);
        let newest_entry = newest_entry.map(|(page_key, entry)| (page_key.db, entry.cause));
        newest_entry.chain(self.pages.find_entries(name))
    }

    /// The key must not be queued yet.
    #[inline]
    pub fn push_entry(&mut self, page_key: PageKey, name: &[u8], entry: QueueEntry) {
        self.flush_to_pages();
        if name.len() > MAX_RETAINED_NAME_LEN {
            return self.pages.push_entry(page_key, name, entry);
        }
        name.clone_into(&mut self.newest_name);
        self.newest_entry = Some((page_key, entry));
    }

    #[inline]
    pub fn remove_key(&mut self, db: Db, name: &[u8]) -> Option<QueueEntry> {
        if self.is_newest_key(Some(db), name) {
            return self.newest_entry.take().map(|(_, entry)| entry);
        }
        self.pages.remove_key(db, name)
    }

    /// Returns the pages, which then hold every key.
    #[inline]
    pub fn flush_to_pages(&mut self) -> &mut PagedQueue {
        if let Some((page_key, entry)) = self.newest_entry.take() {
            self.pages.push_entry(page_key, &self.newest_name, entry);
        }
        &mut self.pages
    }

    #[inline]
    fn is_newest_key(&self, db: Option<Db>, name: &[u8]) -> bool {
        self.newest_entry.as_ref().is_some_and(|(page_key, _)| {
            db.is_none_or(|db| db == page_key.db) && self.newest_name == name
        })
    }
}
