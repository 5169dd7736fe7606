//! Module state.

use std::cell::LazyCell;

use crate::host::Ctx;

/// A static for state made of `Cell`s and `RefCell`s.
pub struct Global<T>(T);
/// A `Global` that is initialized to its default on first use.
pub type LazyGlobal<T> = Global<LazyCell<T>>;

// SAFETY: every access requires a `Ctx`, and thus the server's lock. A reference to the value can
// be sent to another thread only if `T` is `Sync` itself.
unsafe impl<T> Sync for Global<T> {}

impl<T> Global<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }

    #[inline]
    pub fn get(&'static self, _: &Ctx) -> &'static T {
        &self.0
    }
}

impl<T: Default> LazyGlobal<T> {
    pub const fn new_lazy() -> Self {
        Self(LazyCell::new(T::default))
    }
}
