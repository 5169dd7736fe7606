//! Reads the server's `INFO`.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use safestr_core::types::Db;

use crate::host::{Ctx, SERVER, raw};

pub struct InfoSection(*mut raw::RedisModuleServerInfoData);

impl Ctx {
    pub fn get_info(&self, section: &CStr) -> InfoSection {
        // SAFETY: `self` proves that the lock is held, and no context owns the result.
        InfoSection(unsafe { api!(RedisModule_GetServerInfo)(null_mut(), section.as_ptr()) })
    }

    /// Whether a `RESTORE` has succeeded, as when `MIGRATE` delivers a key outside a cluster.
    pub fn has_restored_keys(&self) -> bool {
        let statistics = self.get_info(c"commandstats");
        let get_count = |name| statistics.get_subfield(c"cmdstat_restore", name);
        get_count("calls") > get_count("failed_calls")
    }

    pub fn count_unsaved_changes(&self) -> u64 {
        self.get_info(c"persistence").get_number(c"rdb_changes_since_last_save")
    }

    /// Whether an I/O thread may own the connection to the primary, except while one of the
    /// primary's commands runs. Writing to that connection at other times is then a data race.
    pub fn has_threaded_primary_link(&self) -> bool {
        SERVER.redis_version >= (8, 4, 0)
            && self.get_info(c"server").get_number(c"io_threads_active") == 1
    }
}

impl InfoSection {
    pub fn get_text(&self, field: &CStr) -> Option<&str> {
        // SAFETY: the value lives as long as the section.
        unsafe {
            let value = api!(RedisModule_ServerInfoGetFieldC)(self.0, field.as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value))?.to_str().ok()
        }
    }

    pub fn get_number(&self, field: &CStr) -> u64 {
        self.get_text(field).and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    /// For the `replication` section: whether a replica is waiting for or receiving a snapshot.
    pub fn has_syncing_replica(&self) -> bool {
        let get_line = |index| self.get_text(&CString::new(format!("slave{index}")).ok()?);
        (0..).map_while(get_line).any(|line| !line.contains("state=online"))
    }

    /// A count from a database's line in `INFO keyspace`, such as `keys` or `expires`.
    pub fn get_db_field(&self, db: Db, name: &str) -> Option<u64> {
        self.get_subfield(&CString::new(format!("db{db}")).ok()?, name)
    }

    fn get_subfield(&self, field: &CStr, name: &str) -> Option<u64> {
        let mut pairs = self.get_text(field)?.split(',');
        pairs.find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')?.parse().ok())
    }
}

impl Drop for InfoSection {
    fn drop(&mut self) {
        // SAFETY: `self` owns the section.
        unsafe { api!(RedisModule_FreeServerInfo)(null_mut(), self.0) }
    }
}
