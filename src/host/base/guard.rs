//! Stops a panic from unwinding into the server, which would abort.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::host::log_warning;

/// The callbacks through which the server enters the module.
#[derive(Clone, Copy, Debug)]
pub enum EntryPoint {
    Load,
    Keys,
    Command,
    Reply,
    Filter,
    Event,
    Lifecycle,
    Timer,
    Rearm,
    Scan,
    Config,
    Info,
    Journal,
}

/// Runs the body of a C entry point. Returns `None` if it panicked.
#[inline]
pub fn catch_panic<T>(entry_point: EntryPoint, body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(|| {
        inject_fault(entry_point);
        body()
    }))
    .ok()
}

/// Logs the location of each panic. The panic message is omitted, since it may contain a key.
pub fn install_panic_hook() {
    std::panic::set_hook(Box::new(|panic| {
        let location = panic.location().map(ToString::to_string).unwrap_or_default();
        log_warning(&format!("internal error at {location}; please report it"));
    }));
}

#[inline(always)]
fn inject_fault(entry_point: EntryPoint) {
    let has_trigger = || std::fs::exists(format!("panic-in-{entry_point:?}")).unwrap_or(false);
    assert!(!(cfg!(feature = "fault-injection") && has_trigger()), "injected fault");
}
