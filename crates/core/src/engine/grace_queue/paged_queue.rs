//! Stores queued keys compactly.
//!
//! Keys with the same database and wait become due in their order of arrival. So they are packed into
//! small pages in that order, a schedule orders the pages, and an index finds a key by its name. A key
//! needs no allocation of its own, and a flush, a swap or a policy change visits only the pages.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::rc::Rc;

use hashbrown::{DefaultHashBuilder, HashMap, HashTable};
use slab::Slab;

use super::{Cause, PageKey, QueueClass, QueueEntry, get_due_time};
use crate::types::{Db, Millis};

const MAX_PAGE_KEYS: usize = 64;
const MAX_PAGE_NAME_BYTES: usize = 8 << 10;
/// The memory of a key without its name, with its share of the index; of a page, with its schedule
/// entry; and of a `WriteSource` that no other key shares.
const KEY_BYTES: usize = 48;
const PAGE_BYTES: usize = 320;
const SOURCE_BYTES: usize = 256;

struct Page {
    page_key: PageKey,
    /// Each entry, or `None` if it was removed, and the offset at which its name ends.
    slots: Vec<(Option<QueueEntry>, u32)>,
    names: Vec<u8>,
    /// All slots before this index are empty.
    front_index: usize,
    key_count: usize,
    bytes: usize,
    /// Its time in the schedule, which is never later than its first key is due.
    scheduled_time: Millis,
    /// The generation of the policy under which its keys were queued.
    generation: u64,
}

/// Finds a key's slot. It keeps the hash so that the index can grow without reading a page.
#[derive(Clone, Copy, PartialEq, Eq)]
struct IndexEntry {
    hash: u32,
    slot: u32,
}

#[derive(Default)]
pub struct PagedQueue {
    pages: Slab<Page>,
    index: HashTable<IndexEntry>,
    hasher: DefaultHashBuilder,
    /// The pages that take new keys.
    open_pages: HashMap<PageKey, usize>,
    /// These two are indexed by `QueueClass`.
    schedules: [BTreeSet<(Millis, usize)>; 3],
    counts: [usize; 3],
    bytes: usize,
    generation: u64,
    /// No page before this index has an older generation.
    next_stale_page_index: usize,
}

impl IndexEntry {
    fn new(hash: u32, page: usize, slot: usize) -> Self {
        Self { hash, slot: (page * MAX_PAGE_KEYS + slot) as u32 }
    }

    /// The index uses both the high and the low bits of a hash.
    fn get_wide_hash(&self) -> u64 {
        u64::from(self.hash) << 32 | u64::from(self.hash)
    }

    fn get_position(self) -> (usize, usize) {
        (self.slot as usize / MAX_PAGE_KEYS, self.slot as usize % MAX_PAGE_KEYS)
    }
}

impl Page {
    fn get_name(&self, slot: usize) -> &[u8] {
        let start = slot.checked_sub(1).map_or(0, |previous_slot| self.slots[previous_slot].1);
        &self.names[start as usize..self.slots[slot].1 as usize]
    }

    fn find_first_entry(&mut self) -> Option<&QueueEntry> {
        self.front_index +=
            self.slots[self.front_index..].iter().take_while(|slot| slot.0.is_none()).count();
        self.slots.get(self.front_index)?.0.as_ref()
    }

    fn accepts_entry(&self, entry: &QueueEntry) -> bool {
        let last_entry = self.slots.iter().rev().find_map(|slot| slot.0.as_ref());
        self.slots.len() < MAX_PAGE_KEYS
            && self.names.len() < MAX_PAGE_NAME_BYTES
            && last_entry.is_none_or(|last_entry| last_entry.start <= entry.start)
    }
}

impl PagedQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.index.is_empty()
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn count_keys(&self, class: QueueClass) -> usize {
        self.counts[class as usize]
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get_entry(&mut self, db: Db, name: &[u8]) -> Option<(PageKey, &mut QueueEntry)> {
        let (page, slot) = self.find_key(Some(db), name)?.get_position();
        let page = &mut self.pages[page];
        Some((page.page_key, page.slots[slot].0.as_mut()?))
    }

    /// `None` matches any database.
    pub fn contains_key(&self, db: Option<Db>, name: &[u8]) -> bool {
        self.find_key(db, name).is_some()
    }

    /// Each database in which `name` is queued, with the cause.
    pub fn find_entries(&self, name: &[u8]) -> impl Iterator<Item = (Db, Cause)> {
        let probe = IndexEntry { hash: self.hash_name(name), slot: 0 };
        self.index.iter_hash(probe.get_wide_hash()).filter_map(move |index_entry| {
            let (page, slot) = index_entry.get_position();
            let page = &self.pages[page];
            let entry = page.slots[slot].0.as_ref().filter(|_| page.get_name(slot) == name)?;
            Some((page.page_key.db, entry.cause))
        })
    }

    /// The key must not be queued yet.
    pub fn push_entry(&mut self, page_key: PageKey, name: &[u8], entry: QueueEntry) {
        let due_time = get_due_time(entry.start, page_key.wait_ms);
        let open_page = self.open_pages.get(&page_key).copied();
        let id =
            open_page.filter(|&id| self.pages[id].accepts_entry(&entry)).unwrap_or_else(|| {
                let id = self.add_page(page_key, due_time);
                self.open_pages.insert(page_key, id);
                open_page.inspect(|&full_page| self.close_page(full_page));
                id
            });
        if due_time < self.pages[id].scheduled_time {
            self.schedule_page(id, due_time);
        }
        self.append_entry(id, name, entry);
    }

    pub fn remove_key(&mut self, db: Db, name: &[u8]) -> Option<QueueEntry> {
        let index_entry = self.find_key(Some(db), name)?;
        let (entry, (id, _)) = (self.take_entry(index_entry), index_entry.get_position());
        let page = &self.pages[id];
        let is_open = self.open_pages.get(&page.page_key) == Some(&id);
        // The open page stays, or every few keys would allocate a page and free it.
        if is_open && page.key_count == 0 {
            self.compact_page(id);
        } else if !is_open && page.key_count <= page.slots.len() / 4 {
            self.close_page(id);
        }
        entry
    }

    /// A page of `class` whose first key is due by `time`.
    pub fn find_due_page(&mut self, class: QueueClass, time: Millis) -> Option<usize> {
        loop {
            let &(scheduled_time, id) = self.schedules[class as usize].first()?;
            let page = &mut self.pages[id];
            let wait_ms = page.page_key.wait_ms;
            match page.find_first_entry().map(|entry| get_due_time(entry.start, wait_ms)) {
                _ if scheduled_time > time => return None,
                None => self.free_page(id),
                Some(due_time) if due_time > time => self.schedule_page(id, due_time),
                Some(_) => return Some(id),
            }
        }
    }

    /// Makes `find_stale_page` return each page that exists now, so that its keys are queued again.
    pub fn mark_stale(&mut self) {
        (self.generation, self.next_stale_page_index) = (self.generation + 1, 0);
        self.open_pages.clear();
    }

    pub fn find_stale_page(&mut self) -> Option<usize> {
        while self.next_stale_page_index < self.pages.capacity() {
            let id = self.next_stale_page_index;
            match self.pages.get(id).filter(|page| page.generation < self.generation) {
                Some(page) if page.key_count > 0 => return Some(id),
                Some(_) => self.free_page(id),
                None => {}
            }
            self.next_stale_page_index += 1;
        }
        None
    }

    /// `map_db` returns the database that now has the keys of a database, or `None` if they were flushed.
    pub fn map_databases(&mut self, map_db: impl Fn(Db) -> Option<Db>) {
        self.open_pages.clear();
        let mut flushed_pages = Vec::new();
        for (id, page) in &mut self.pages {
            map_db(page.page_key.db)
                .map_or_else(|| flushed_pages.push(id), |db| page.page_key.db = db);
        }
        if flushed_pages.len() == self.pages.len() {
            *self = Self::default();
        } else if !flushed_pages.is_empty() {
            flushed_pages.into_iter().for_each(|id| self.free_page(id));
            self.index.retain(|index_entry| self.pages.contains(index_entry.get_position().0));
        }
    }

    /// Frees the memory of a burst that has drained.
    pub fn release_memory(&mut self) {
        if self.is_empty() {
            *self = Self::default();
        } else if self.index.capacity() > 8 * self.index.len() + 1024 {
            self.index.shrink_to(2 * self.index.len(), IndexEntry::get_wide_hash);
        }
    }

    /// The database and the name of each key that a rule is to enforce.
    pub fn iter_enforced_keys(&self) -> impl Iterator<Item = (Db, &[u8])> {
        let pages =
            self.pages.iter().filter(|(_, page)| page.page_key.class != QueueClass::Audited);
        pages.flat_map(|(_, page)| {
            let slots = (0..page.slots.len()).filter(|&slot| page.slots[slot].0.is_some());
            slots.map(|slot| (page.page_key.db, page.get_name(slot)))
        })
    }

    /// The database is left out of the hash, so that `SWAPDB` need not update the index.
    fn hash_name(&self, name: &[u8]) -> u32 {
        self.hasher.hash_one(name) as u32
    }

    fn find_key(&self, db: Option<Db>, name: &[u8]) -> Option<IndexEntry> {
        if self.is_empty() {
            return None;
        }
        let probe = IndexEntry { hash: self.hash_name(name), slot: 0 };
        let is_match = |index_entry: &IndexEntry| {
            let (page, slot) = index_entry.get_position();
            index_entry.hash == probe.hash
                && db.is_none_or(|db| db == self.pages[page].page_key.db)
                && self.pages[page].get_name(slot) == name
        };
        self.index.find(probe.get_wide_hash(), is_match).copied()
    }

    fn append_entry(&mut self, id: usize, name: &[u8], entry: QueueEntry) {
        // Its cache holds two references to a `WriteSource`, this key a third, and the next key,
        // which is about to be queued, may hold a fourth.
        let source_bytes = if Rc::strong_count(&entry.source) <= 4 { SOURCE_BYTES } else { 0 };
        let (hash, page) = (self.hash_name(name), &mut self.pages[id]);
        let index_entry = IndexEntry::new(hash, id, page.slots.len());
        let wide_hash = index_entry.get_wide_hash();
        self.index.insert_unique(wide_hash, index_entry, IndexEntry::get_wide_hash);
        page.names.extend(name);
        page.slots.push((Some(entry), page.names.len() as u32));
        page.key_count += 1;
        page.bytes += KEY_BYTES + name.len() + source_bytes;
        self.bytes += KEY_BYTES + name.len() + source_bytes;
        self.counts[page.page_key.class as usize] += 1;
    }

    fn take_entry(&mut self, index_entry: IndexEntry) -> Option<QueueEntry> {
        let wide_hash = index_entry.get_wide_hash();
        self.index.find_entry(wide_hash, |other_entry| *other_entry == index_entry).ok()?.remove();
        let (id, slot) = index_entry.get_position();
        let page = &mut self.pages[id];
        page.key_count -= 1;
        self.counts[page.page_key.class as usize] -= 1;
        page.slots[slot].0.take()
    }

    /// Removes the first key of a page.
    pub fn pop_entry(&mut self, id: usize) -> Option<(Db, &[u8], QueueEntry)> {
        self.pages[id].find_first_entry()?;
        let (db, slot) = (self.pages[id].page_key.db, self.pages[id].front_index);
        let hash = self.hash_name(self.pages[id].get_name(slot));
        let entry = self.take_entry(IndexEntry::new(hash, id, slot))?;
        Some((db, self.pages[id].get_name(slot), entry))
    }

    fn add_page(&mut self, page_key: PageKey, scheduled_time: Millis) -> usize {
        let (slots, names, front_index, key_count, bytes) = Default::default();
        let generation = self.generation;
        let page = Page {
            page_key,
            slots,
            names,
            front_index,
            key_count,
            bytes,
            scheduled_time,
            generation,
        };
        let id = self.pages.insert(page);
        self.schedules[page_key.class as usize].insert((scheduled_time, id));
        self.bytes += PAGE_BYTES;
        id
    }

    fn schedule_page(&mut self, id: usize, time: Millis) {
        let page = &mut self.pages[id];
        let schedule = &mut self.schedules[page.page_key.class as usize];
        schedule.remove(&(std::mem::replace(&mut page.scheduled_time, time), id));
        schedule.insert((time, id));
    }

    /// Frees the spare memory of a page that accepts no more keys.
    fn close_page(&mut self, id: usize) {
        match self.pages[id].key_count {
            0 => return self.free_page(id),
            key_count if key_count <= self.pages[id].slots.len() * 3 / 4 => self.compact_page(id),
            _ => {}
        }
        self.pages[id].slots.shrink_to_fit();
        self.pages[id].names.shrink_to_fit();
    }

    /// Removes the empty slots of a page.
    fn compact_page(&mut self, id: usize) {
        let pop_entry = || self.pop_entry(id).map(|(_, name, entry)| (entry, name.to_vec()));
        let entries: Vec<_> = std::iter::from_fn(pop_entry).collect();
        let page = &mut self.pages[id];
        page.slots.clear();
        page.names.clear();
        page.names.shrink_to(MAX_PAGE_NAME_BYTES);
        page.front_index = 0;
        self.bytes -= std::mem::take(&mut page.bytes);
        entries.into_iter().for_each(|(entry, name)| self.append_entry(id, &name, entry));
    }

    /// The caller must clear the index of any keys that are still in the page.
    fn free_page(&mut self, id: usize) {
        let page = self.pages.remove(id);
        self.schedules[page.page_key.class as usize].remove(&(page.scheduled_time, id));
        self.counts[page.page_key.class as usize] -= page.key_count;
        self.bytes -= PAGE_BYTES + page.bytes;
        if self.open_pages.get(&page.page_key) == Some(&id) {
            self.open_pages.remove(&page.page_key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::engine::grace_queue::GraceQueue;
    use crate::engine::write_source::{FlagStatus, WriteSource};
    use crate::syntax::token::PackedToken;

    fn create_entry(start: Millis, source: &Rc<WriteSource>) -> QueueEntry {
        QueueEntry {
            start,
            cause: Cause::Created,
            source: source.clone(),
            flag_status: FlagStatus::No,
        }
    }

    fn create_source() -> Rc<WriteSource> {
        Rc::new(WriteSource { command: PackedToken::default(), client: None })
    }

    fn pop_key(queue: &mut PagedQueue, page: usize) -> (Db, String, QueueEntry) {
        let (db, name, entry) = queue.pop_entry(page).unwrap();
        (db, String::from_utf8(name.into()).unwrap(), entry)
    }

    #[test]
    fn queue_matches_a_reference_map() {
        let (mut rng, source) = (fastrand::Rng::with_seed(4), create_source());
        let (mut queue, mut due_times) = (GraceQueue::default(), BTreeMap::new());
        let create_key = |db, wait_ms| PageKey { db, wait_ms, class: QueueClass::Enforced };
        for now in 0..60_000 {
            let (db, key) = (rng.i32(..2).rem_euclid(2), rng.u16(..1_500).to_string());
            let wait_ms = rng.choice([10, 900, 5_000]).unwrap();
            match (rng.u16(..2_000), due_times.remove(&(db, key.clone()))) {
                (_, Some(_)) => assert!(queue.remove_key(db, key.as_bytes()).is_some()),
                (0, _) => {
                    queue.flush_to_pages().map_databases(|db| (db == 0).then_some(1));
                    let remaining_due_times = due_times.into_iter().filter(|((db, _), _)| *db == 0);
                    due_times = remaining_due_times
                        .map(|((_, key), due_time)| ((1, key), due_time))
                        .collect();
                }
                (1, _) => {
                    queue.flush_to_pages().mark_stale();
                    let mut requeued_count = 0;
                    while let Some(page) = queue.flush_to_pages().find_stale_page() {
                        let (db, name, entry) = pop_key(queue.flush_to_pages(), page);
                        due_times
                            .insert((db, name.clone()), get_due_time(entry.start, wait_ms))
                            .unwrap();
                        queue.push_entry(create_key(db, wait_ms), name.as_bytes(), entry);
                        requeued_count += 1;
                    }
                    assert_eq!(requeued_count, due_times.len());
                }
                _ => {
                    assert!(!queue.contains_key(Some(db), key.as_bytes()));
                    let entry = create_entry(now, &source);
                    queue.push_entry(create_key(db, wait_ms), key.as_bytes(), entry);
                    due_times.insert((db, key), get_due_time(now, wait_ms));
                }
            }
            if now % 50 == 0 {
                while let Some(page) =
                    queue.flush_to_pages().find_due_page(QueueClass::Enforced, now)
                {
                    let (db, name, _) = pop_key(queue.flush_to_pages(), page);
                    assert!(due_times.remove(&(db, name)).unwrap() <= now);
                }
                assert!(due_times.values().all(|&due_time| due_time > now));
            }
            assert_eq!(queue.len(), due_times.len());
            assert_eq!(queue.count_keys(QueueClass::Enforced), due_times.len());
        }
        while let Some(page) =
            queue.flush_to_pages().find_due_page(QueueClass::Enforced, Millis::MAX)
        {
            pop_key(queue.flush_to_pages(), page);
        }
        assert_eq!((queue.len(), queue.bytes()), (0, 0));
    }

    #[test]
    fn a_key_takes_at_most_64_bytes_besides_its_name() {
        let (mut queue, source) = (PagedQueue::default(), create_source());
        let page_key = PageKey { db: 0, wait_ms: 1_000, class: QueueClass::Enforced };
        for count in 1..=120_000_usize {
            queue.push_entry(page_key, &count.to_le_bytes(), create_entry(0, &source));
            if count % 5_000 == 0 {
                let get_page_bytes = |(_, page): (_, &Page)| {
                    page.slots.capacity() * size_of_val(&page.slots[0]) + page.names.capacity()
                };
                let used_bytes = queue.pages.iter().map(get_page_bytes).sum::<usize>()
                    + queue.pages.capacity() * size_of::<Page>()
                    + queue.index.allocation_size();
                assert!(
                    used_bytes <= count * (8 + 64) && used_bytes <= queue.bytes() * 9 / 8,
                    "{used_bytes}"
                );
            }
        }
    }
}
