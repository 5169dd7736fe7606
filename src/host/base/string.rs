//! The server's reference-counted strings.

use std::borrow::Borrow;
use std::cell::{Cell, RefCell, UnsafeCell};
use std::ffi::c_int;
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};

use safestr_core::keyspace::Name;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::types::Millis;

use crate::host::{Ctx, Global, StrPtr, raw};

/// Used only by reference, whose address is the server's pointer.
#[repr(C)]
pub struct Str(UnsafeCell<[u8; 0]>);

/// A command's name and arguments.
pub type Argv<'a> = &'a [&'a Str];

pub struct OwnedStr(NonNull<raw::RedisModuleString>);

/// A string that is created on first use and never freed.
pub struct StaticStr(Cell<Option<&'static Str>>);

/// Returns a `&'static Str` with this text, for a call that does not retain it.
macro_rules! static_str {
    ($ctx:expr, $text:expr) => {{
        use $crate::host::base::{global::Global, string::StaticStr};
        static STRING: Global<StaticStr> = Global::new(StaticStr::new());
        STRING.get($ctx).get_or_create($text)
    }};
}
pub(crate) use static_str;

/// A string that many commands may retain. Each queued command retains its arguments, and Redis 8.6
/// aborts at 2^23 references, so the string is replaced after 255 uses.
pub struct SharedStr(RefCell<Option<(OwnedStr, u8)>>);

/// Returns an `OwnedStr` with this text, usually without allocating.
macro_rules! shared_str {
    ($ctx:expr, $text:expr) => {{
        use $crate::host::base::{global::Global, string::SharedStr};
        static STRING: Global<SharedStr> = Global::new(SharedStr::new());
        STRING.get($ctx).get_or_create($text)
    }};
}
pub(crate) use shared_str;

impl Str {
    /// # Safety
    /// `string` must stay alive for `'a`.
    pub(in crate::host) unsafe fn from_raw<'a>(string: StrPtr) -> &'a Self {
        // SAFETY: `Str` is zero-sized, and the caller guarantees that the pointer is valid.
        unsafe { &*string.cast() }
    }

    /// # Safety
    /// `argv` must hold `argc` strings that stay alive for `'a`.
    pub(in crate::host) unsafe fn from_argv<'a>(argv: *mut StrPtr, argc: c_int) -> Argv<'a> {
        if argc <= 0 {
            return &[];
        }
        // SAFETY: `&Str` has the layout of `StrPtr`, and the caller guarantees the rest.
        unsafe { std::slice::from_raw_parts(argv.cast(), argc as usize) }
    }

    pub(in crate::host) fn as_raw(&self) -> StrPtr {
        self.0.get().cast()
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        let mut len = 0;
        // SAFETY: the string is alive, and the server does not modify a string that is in use.
        unsafe {
            let start = api!(RedisModule_StringPtrLen)(self.as_raw(), &mut len);
            std::slice::from_raw_parts(start.cast(), len)
        }
    }

    pub(in crate::host) fn from_builtin(ctx: &Ctx, command: Builtin) -> &'static Self {
        static NAMES: Global<[StaticStr; Builtin::ALL.len()]> =
            Global::new([const { StaticStr::new() }; Builtin::ALL.len()]);
        NAMES.get(ctx)[command as usize].get_or_create(command.c_name().to_bytes())
    }
}

impl Name for Str {
    type Retained = OwnedStr;

    #[inline(always)]
    fn retain(&self) -> OwnedStr {
        // SAFETY: the string is alive, and the call returns a new reference.
        unsafe { OwnedStr::from_raw(api!(RedisModule_HoldString)(null_mut(), self.as_raw())) }
            .expect("the server allocates or aborts")
    }

    #[inline]
    fn get_address(&self) -> usize {
        self.as_raw().addr()
    }
}

impl Borrow<Str> for OwnedStr {
    #[inline]
    fn borrow(&self) -> &Str {
        self
    }
}

impl AsRef<[u8]> for Str {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl OwnedStr {
    pub fn new(bytes: &[u8]) -> Self {
        let (start, len) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the server copies the bytes into a string that no context owns.
        unsafe { Self::from_raw(api!(RedisModule_CreateString)(null_mut(), start, len)) }
            .expect("the server allocates or aborts")
    }

    pub fn from_integer(value: i64) -> Self {
        Self::new(itoa::Buffer::new().format(value).as_bytes())
    }

    /// On a busy server, consecutive writes often have the same deadline, so they share one string.
    #[inline]
    pub(in crate::host) fn from_deadline(ctx: &Ctx, deadline: Millis) -> Self {
        static CACHE: Global<(Cell<Millis>, SharedStr)> =
            Global::new((Cell::new(0), SharedStr::new()));
        let (last_deadline, string) = CACHE.get(ctx);
        if last_deadline.replace(deadline) != deadline {
            string.0.take();
        }
        string.retain_or_create(|| Self::from_integer(deadline))
    }

    /// # Safety
    /// `string` must be null, or a reference that the caller owns.
    pub(in crate::host) unsafe fn from_raw(string: StrPtr) -> Option<Self> {
        NonNull::new(string).map(Self)
    }

    pub(in crate::host) fn into_raw(self) -> StrPtr {
        std::mem::ManuallyDrop::new(self).0.as_ptr()
    }
}

impl Deref for OwnedStr {
    type Target = Str;

    fn deref(&self) -> &Str {
        // SAFETY: `self` owns a reference to the string.
        unsafe { Str::from_raw(self.0.as_ptr()) }
    }
}

impl Drop for OwnedStr {
    fn drop(&mut self) {
        // SAFETY: releases the one reference that `self` owns.
        unsafe { api!(RedisModule_FreeString)(null_mut(), self.0.as_ptr()) }
    }
}

impl StaticStr {
    pub const fn new() -> Self {
        Self(Cell::new(None))
    }

    #[inline]
    pub fn get_or_create(&self, text: impl AsRef<[u8]>) -> &'static Str {
        self.0.get().unwrap_or_else(|| {
            // SAFETY: the reference is never released.
            let string = unsafe { Str::from_raw(OwnedStr::new(text.as_ref()).into_raw()) };
            self.0.set(Some(string));
            string
        })
    }
}

impl SharedStr {
    pub const fn new() -> Self {
        Self(RefCell::new(None))
    }

    #[inline]
    pub fn get_or_create(&self, text: &str) -> OwnedStr {
        self.retain_or_create(|| OwnedStr::new(text.as_bytes()))
    }

    #[inline]
    fn retain_or_create(&self, create_string: impl FnOnce() -> OwnedStr) -> OwnedStr {
        let mut current_string = self.0.borrow_mut();
        current_string.take_if(|(_, use_count)| *use_count == u8::MAX);
        let (string, use_count) = current_string.get_or_insert_with(|| (create_string(), 0));
        *use_count += 1;
        string.retain()
    }
}
