//! Checks whether a hash has a field with a TTL, a feature of Redis 7.4 and Valkey 9.0.

use std::ffi::c_void;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Db;

use super::scan::Cursor;
use crate::host::{
    Ctx, EntryPoint, KeyPtr, OpenMode, OwnedStr, ReplyView, SERVER, Str, StrPtr, catch_panic,
    static_str,
};

const FIELDS_PER_BATCH: usize = 256;
/// Checking more fields would block the server, so a larger hash is assumed to have a field TTL.
const MAX_FIELD_COUNT: usize = 50_000;

impl Ctx {
    /// `name` must be a hash. Returns true if the check fails, which loses no data.
    pub fn hash_has_field_ttl(&mut self, name: &Str) -> bool {
        if has_api!(RedisModule_HashFieldMinExpire) {
            let Some(key) = self.open_key(name, OpenMode::NoEffects) else { return false };
            // SAFETY: the handle is open.
            return unsafe { api!(RedisModule_HashFieldMinExpire)(key.as_raw()) } >= 0;
        }
        self.may_have_field_ttls(&[self.get_db()]) && self.query_field_ttls(name).unwrap_or(true)
    }

    /// False if no hash in these databases has a field with a TTL.
    pub fn may_have_field_ttls(&self, dbs: &[Db]) -> bool {
        if SERVER.redis_version < (7, 4, 0) && SERVER.valkey_version < Some((9, 0, 0)) {
            return false;
        }
        let info = self.get_info(c"keyspace");
        let fields = ["subexpiry", "keys_with_volatile_items"];
        dbs.iter()
            .any(|&db| fields.iter().find_map(|field| info.get_db_field(db, field)) != Some(0))
    }

    /// Without an API function, each field needs an `HPTTL`. That counts as an access, so the key's
    /// idle time or frequency is restored afterwards.
    fn query_field_ttls(&mut self, name: &Str) -> Option<bool> {
        let key = self.open_key(name, OpenMode::NoEffects)?;
        let (idle_ms, frequency) = (key.get_idle_ms(), key.get_frequency());
        drop(key);
        let has_ttl = self.scan_fields(name);
        let key = self.open_key(name, OpenMode::NoEffects)?;
        // SAFETY: the handle is open.
        unsafe {
            frequency.map(|frequency| api!(RedisModule_SetLFU)(key.as_raw(), frequency));
            if let Some(idle_ms) = idle_ms {
                api!(RedisModule_SetLRU)(key.as_raw(), idle_ms);
                // Valkey 9.1 multiplies by 1,000 where it should divide, so it accepts only steps
                // of 1,000 seconds. Rounding down prevents an early eviction.
                if key.get_idle_ms().is_some_and(|actual_ms| actual_ms.abs_diff(idle_ms) > 1_000) {
                    api!(RedisModule_SetLRU)(key.as_raw(), idle_ms / 1_000_000);
                }
            }
        }
        has_ttl
    }

    fn scan_fields(&mut self, name: &Str) -> Option<bool> {
        let cursor = Cursor::default();
        for _ in 0..MAX_FIELD_COUNT / FIELDS_PER_BATCH {
            let (mut fields, mut has_more_fields) = (Vec::<OwnedStr>::new(), true);
            let key = self.open_key(name, OpenMode::NoEffects)?;
            while has_more_fields && fields.len() < FIELDS_PER_BATCH {
                let (key, cursor, data) = (key.as_raw(), cursor.as_raw(), (&raw mut fields).cast());
                // SAFETY: the handle, the cursor and `fields` outlive the call.
                let status =
                    unsafe { api!(RedisModule_ScanKey)(key, cursor, Some(on_field), data) };
                has_more_fields = status != 0;
            }
            drop(key);
            let count = OwnedStr::from_integer(fields.len() as i64);
            let mut args = vec![name, static_str!(self, "FIELDS"), &count];
            args.extend(fields.iter().map(|field| &**field));
            let is_ttl = |ttl: ReplyView| ttl.as_integer() >= Some(0);
            let has_ttl = !fields.is_empty()
                && self.call_local(Builtin::HPTtl, &args).ok()?.as_view().iter_items().any(is_ttl);
            if has_ttl || !has_more_fields {
                return Some(has_ttl);
            }
        }
        None
    }
}

unsafe extern "C" fn on_field(_: KeyPtr, field: StrPtr, _: StrPtr, fields: *mut c_void) {
    // SAFETY: `field` lives for this call, and `fields` is the vector that `scan_fields` passed.
    catch_panic(EntryPoint::Scan, || unsafe {
        (*fields.cast::<Vec<OwnedStr>>()).push(OwnedStr::new(Str::from_raw(field).as_bytes()))
    });
}
