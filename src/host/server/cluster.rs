//! Slots and atomic slot migration. A migration imports strings as plain `SET`s on a primary. These
//! are not client writes: refusing one would lose the key, and repairing it would expire a key that
//! predates the rule.

use std::cell::RefCell;
use std::ffi::{c_char, c_void};
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::slice::from_raw_parts;

use crate::host::{Ctx, Global, SERVER, Str, raw};

const VALKEY_MIGRATION_EVENT: u64 = 19;
/// The subevents for started, failed and completed.
const VALKEY_IMPORT_SUBEVENTS: [u64; 3] = [0, 2, 4];
const VALKEY_EXPORT_SUBEVENTS: [u64; 3] = [1, 3, 5];
const REDIS_IMPORT_SUBEVENTS: [u64; 3] = [
    raw::REDISMODULE_SUBEVENT_CLUSTER_SLOT_MIGRATION_IMPORT_STARTED,
    raw::REDISMODULE_SUBEVENT_CLUSTER_SLOT_MIGRATION_IMPORT_FAILED,
    raw::REDISMODULE_SUBEVENT_CLUSTER_SLOT_MIGRATION_IMPORT_COMPLETED,
];

#[repr(C)]
struct ValkeyMigration {
    version: u64,
    job_name: [c_char; 41],
    ranges: *const [i32; 2],
    range_count: u32,
}

type NodeId = [u8; raw::REDISMODULE_NODE_ID_LEN as usize];
type SlotRanges = RefCell<Vec<RangeInclusive<u32>>>;

static IMPORTING_SLOTS: Global<SlotRanges> = Global::new(RefCell::new(Vec::new()));
static EXPORTING_SLOTS: Global<SlotRanges> = Global::new(RefCell::new(Vec::new()));

/// Requires Redis 7.4 or Valkey.
pub fn get_key_slot(key: &Str) -> u32 {
    // SAFETY: the key is alive.
    unsafe { api!(RedisModule_ClusterKeySlot)(key.as_raw()) }
}

/// Redis and Valkey use different ids for this event, and each uses the other's for another event.
pub(in crate::host) fn get_migration_event() -> Option<u64> {
    let (id, is_supported) = match SERVER.valkey_version {
        Some(version) => (VALKEY_MIGRATION_EVENT, version >= (9, 0, 0)),
        None => (raw::REDISMODULE_EVENT_CLUSTER_SLOT_MIGRATION, SERVER.redis_version >= (8, 4, 0)),
    };
    (is_supported && SERVER.is_cluster).then_some(id)
}

impl Ctx {
    #[inline]
    pub fn is_importing(&self, key: &Str) -> bool {
        IMPORTING_SLOTS.get(self).borrow().iter().any(|slots| slots.contains(&get_key_slot(key)))
    }

    /// While Valkey exports slots, replicating a command that has no key can abort the export.
    pub fn is_exporting_on_valkey(&self) -> bool {
        !EXPORTING_SLOTS.get(self).borrow().is_empty()
    }

    /// After a restart, a cluster's replica reports the primary role until its cron has run.
    pub fn is_uninitialized_replica(&self) -> bool {
        SERVER.is_cluster && !self.is_replica() && {
            // SAFETY: a cluster knows its own node.
            let id = unsafe { *api!(RedisModule_GetMyClusterID)().cast::<NodeId>() };
            self.get_node_flags(id) & raw::REDISMODULE_NODE_SLAVE != 0
        }
    }

    /// The node ids of the cluster's other primaries.
    pub fn list_other_primaries(&self) -> Vec<String> {
        let mut count = 0;
        // SAFETY: the list is null outside a cluster, and otherwise has `count` ids until it is freed.
        let ids: Vec<NodeId> = unsafe {
            let list = api!(RedisModule_GetClusterNodesList)(self.as_raw(), &mut count);
            if list.is_null() {
                return Vec::new();
            }
            let ids = from_raw_parts(list, count).iter().map(|id| *id.cast::<NodeId>()).collect();
            api!(RedisModule_FreeClusterNodesList)(list);
            ids
        };
        let mask = raw::REDISMODULE_NODE_MASTER | raw::REDISMODULE_NODE_MYSELF;
        let ids = ids
            .iter()
            .filter(|&&id| self.get_node_flags(id) & mask == raw::REDISMODULE_NODE_MASTER);
        ids.map(|id| String::from_utf8_lossy(id).into_owned()).collect()
    }

    fn get_node_flags(&self, id: NodeId) -> u32 {
        // The server returns an id without a NUL, but requires one in an argument.
        let (id, mut flags) = ([&id[..], &[0]].concat(), 0);
        // SAFETY: the id is terminated, and the server skips null output pointers.
        unsafe {
            let (get_node_info, null) = (api!(RedisModule_GetClusterNodeInfo), null_mut());
            get_node_info(self.as_raw(), id.as_ptr().cast(), null, null, null_mut(), &mut flags);
        }
        flags as u32
    }

    /// Replaces the imports in progress, after a load. A Valkey replica receives those of its
    /// primary with the snapshot, and no event for their start.
    pub(in crate::host) fn set_valkey_imports(&self, ranges: Vec<RangeInclusive<u32>>) {
        IMPORTING_SLOTS.get(self).replace(ranges);
    }

    /// Ignores all but the migration event. Returns whether an import has completed.
    ///
    /// # Safety
    /// `data` must be that of the server event `id`.
    pub(in crate::host) unsafe fn track_migration(
        &self,
        id: u64,
        subevent: u64,
        data: *mut c_void,
    ) -> bool {
        let is_export = SERVER.is_valkey() && VALKEY_EXPORT_SUBEVENTS.contains(&subevent);
        let subevents @ [started_subevent, _, completed_subevent] = match SERVER.valkey_version {
            Some(_) if is_export => VALKEY_EXPORT_SUBEVENTS,
            Some(_) => VALKEY_IMPORT_SUBEVENTS,
            None => REDIS_IMPORT_SUBEVENTS,
        };
        if Some(id) != get_migration_event() || !subevents.contains(&subevent) {
            return false;
        }
        // SAFETY: each server's data is read as its own type, with the range count that it states.
        let slots: Vec<_> = unsafe {
            if SERVER.is_valkey() {
                let info = &*data.cast::<ValkeyMigration>();
                let ranges = from_raw_parts(info.ranges, info.range_count as usize);
                ranges.iter().map(|&[start, end]| start as u32..=end as u32).collect()
            } else {
                let array = &*(*data.cast::<raw::RedisModuleClusterSlotMigrationInfo>()).slots;
                let ranges = array.ranges.as_slice(array.num_ranges as usize);
                ranges.iter().map(|range| range.start.into()..=range.end.into()).collect()
            }
        };
        let migrating_slots = if is_export { &EXPORTING_SLOTS } else { &IMPORTING_SLOTS }.get(self);
        // A slot is in at most one migration, so any overlapping range belongs to this one.
        migrating_slots.borrow_mut().retain(|old_range| {
            !slots
                .iter()
                .any(|range| old_range.start() <= range.end() && range.start() <= old_range.end())
        });
        if subevent == started_subevent {
            migrating_slots.borrow_mut().extend(slots);
        }
        subevent == completed_subevent && !is_export
    }
}
