//! Direct access to string objects on Redis 6.2 to 7.4: the only code that bypasses the module API.
//!
//! `StringDMA` converts a short string to the `raw` encoding, so the alternative is to call `GET`
//! and `SET`, which cost more than the rest of a compare-and-set. The four release lines get only
//! fixes, and share the two layouts below. One is checked at load and the other on each use. On any
//! other server, or after a mismatch, callers fall back to the commands.
//!
//! They also fall back if the setting `direct-strings` is off, or if another module is loaded,
//! which must be notified of each overwritten value.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::without_provenance_mut;

use safestr_core::keyspace::Name;
use safestr_core::syntax::token::parse_integer;

use crate::host::server::capabilities::MAX_EMBSTR_LEN;
use crate::host::{Ctx, Global, KeyPtr, OwnedStr, SERVER, Str};

const ENCODING_RAW: u8 = 0;
const ENCODING_INT: u8 = 1;
const ENCODING_EMBSTR: u8 = 8;
/// For these values, `SET` may store an object that all keys share.
const SHARED_INTEGERS: Range<i64> = 0..10_000;
/// A longer value is cheaper to pass to `SET`, which need not copy it.
pub(super) const MAX_COPY_LEN: usize = 8 << 10;

/// The start of `RedisModuleKey`.
#[repr(C)]
struct KeyLayout {
    ctx: *const c_void,
    db: *const c_void,
    name: *const c_void,
    value: *mut ObjectLayout,
}

/// `robj`, which is also the layout of a `Str`.
#[repr(C)]
struct ObjectLayout {
    /// The type in the low four bits, where a string is 0, and the encoding in the high four.
    type_and_encoding: u8,
    lru: [u8; 3],
    refcount: i32,
    /// The text, or for the `int` encoding the number itself.
    pointer: *mut u8,
}

/// The value of an open key that holds a string.
pub struct Object<'a>(*mut ObjectLayout, PhantomData<&'a ()>);

pub enum StringContent<'a> {
    Text(&'a [u8]),
    Integer(i64),
}

static IS_DIRECT_ACCESS_ENABLED: Global<Cell<bool>> = Global::new(Cell::new(false));

impl Ctx {
    /// Enables or disables direct access. It stays disabled on a server with an unknown layout.
    pub fn set_direct_access(&self, is_enabled: bool) {
        IS_DIRECT_ACCESS_ENABLED
            .get(self)
            .set(is_enabled && SERVER.has_fixed_layout() && has_known_layout());
    }

    #[inline]
    pub fn has_direct_access(&self) -> bool {
        IS_DIRECT_ACCESS_ENABLED.get(self).get() && self.is_only_module()
    }
}

fn has_known_layout() -> bool {
    let sample = OwnedStr::new(b"probe");
    // SAFETY: a string is an object of at least this size in every release.
    let object = unsafe { &*sample.as_raw().cast::<ObjectLayout>() };
    let text = sample.as_bytes().as_ptr();
    let actual = (object.type_and_encoding, object.refcount, object.pointer.cast_const());
    // An `int` is a C `long`, which must hold every integer.
    actual == (ENCODING_EMBSTR << 4, 1, text) && usize::BITS == 64
}

impl<'a> Object<'a> {
    /// # Safety
    /// The server must have the known layout, and `key` must have been opened with `name`
    /// and stay open for `'a`.
    #[inline]
    pub unsafe fn from_key(key: KeyPtr, name: &Str) -> Option<Self> {
        // SAFETY: the handle starts with these four fields, as the comparison of `name` confirms.
        unsafe {
            let key = &*key.cast::<KeyLayout>();
            let is_string =
                key.name.addr() == name.get_address() && (*key.value).type_and_encoding & 0xf == 0;
            is_string.then_some(Self(key.value, PhantomData))
        }
    }

    #[inline]
    pub fn get_content(&self) -> StringContent<'a> {
        // SAFETY: the object lives while its key is open; any encoding but `int` has text.
        unsafe {
            match (*self.0).type_and_encoding >> 4 {
                ENCODING_INT => StringContent::Integer((*self.0).pointer.addr() as isize as i64),
                _ => StringContent::Text(Str::from_raw(self.0.cast()).as_bytes()),
            }
        }
    }

    /// Overwrites the value if the result equals what `SET` would store. Returns whether it did.
    ///
    /// # Safety
    /// The result of `get_content` must no longer be borrowed.
    #[inline]
    pub unsafe fn try_overwrite(self, text: &[u8]) -> bool {
        let number = parse_integer(text);
        let encoding = match number {
            Some(number) if SHARED_INTEGERS.contains(&number) => return false,
            Some(_) => ENCODING_INT,
            None if text.len() <= MAX_EMBSTR_LEN => ENCODING_EMBSTR,
            None => ENCODING_RAW,
        };
        // SAFETY: no reply or command shares the object, and it keeps its encoding.
        unsafe {
            if (*self.0).type_and_encoding >> 4 != encoding || (*self.0).refcount != 1 {
                return false;
            }
            match (self.get_content(), number) {
                (_, Some(number)) => (*self.0).pointer = without_provenance_mut(number as usize),
                (StringContent::Text(old_text), _) if old_text.len() == text.len() => {
                    (*self.0).pointer.copy_from_nonoverlapping(text.as_ptr(), text.len())
                }
                // A `raw` object owns its text, so a swap lets `new_string` free the old text.
                _ if encoding == ENCODING_RAW && text.len() <= MAX_COPY_LEN => {
                    let new_string = OwnedStr::new(text);
                    let new_object = new_string.as_raw().cast::<ObjectLayout>();
                    assert_eq!((*new_object).type_and_encoding, ENCODING_RAW << 4);
                    std::mem::swap(&mut (*self.0).pointer, &mut (*new_object).pointer);
                }
                _ => return false,
            }
        }
        true
    }
}
