//! Scans a database without changing any key's idle time.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::host::{Ctx, CtxPtr, EntryPoint, KeyHandle, KeyPtr, Str, StrPtr, catch_panic, raw};

/// One `RedisModule_Scan` call visits one bucket, which is often empty.
const STEPS_PER_BATCH: usize = 16;

pub trait Visitor: FnMut(&Str, &KeyHandle) {}
impl<F: FnMut(&Str, &KeyHandle)> Visitor for F {}

pub struct Cursor(NonNull<raw::RedisModuleScanCursor>);

impl Default for Cursor {
    fn default() -> Self {
        // SAFETY: takes no arguments.
        let cursor = NonNull::new(unsafe { api!(RedisModule_ScanCursorCreate)() });
        Self(cursor.expect("the server allocates or aborts"))
    }
}

impl Cursor {
    pub(super) fn as_raw(&self) -> *mut raw::RedisModuleScanCursor {
        self.0.as_ptr()
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        // SAFETY: `self` owns the cursor.
        unsafe { api!(RedisModule_ScanCursorDestroy)(self.as_raw()) }
    }
}

impl Ctx {
    /// Visits a few keys of the context's database, and returns whether there are more.
    pub fn scan_batch<F: Visitor>(&mut self, cursor: &mut Cursor, mut visitor: F) -> bool {
        let (ctx, cursor, visitor) = (self.as_raw(), cursor.as_raw(), (&raw mut visitor).cast());
        // SAFETY: the context, the cursor and the closure outlive the call.
        let scan_bucket =
            || unsafe { api!(RedisModule_Scan)(ctx, cursor, Some(on_key::<F>), visitor) };
        (0..STEPS_PER_BATCH).all(|_| scan_bucket() != 0)
    }
}

unsafe extern "C" fn on_key<F: Visitor>(
    _: CtxPtr,
    name: StrPtr,
    key: KeyPtr,
    visitor: *mut c_void,
) {
    // SAFETY: `visitor` is the closure that `scan_batch` passed. The rest lives for this call.
    catch_panic(EntryPoint::Scan, || unsafe {
        key.cast::<KeyHandle>().as_ref().map(|key| (*visitor.cast::<F>())(Str::from_raw(name), key))
    });
}
