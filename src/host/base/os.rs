//! Operating system functions that `std` lacks.

use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;

/// Spawns a thread with all signals blocked. The server's signals are for its own threads, and
/// exceeding the file size limit must return an error instead of terminating the process.
pub fn spawn_without_signals(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
        let mut signals = MaybeUninit::uninit();
        // SAFETY: the first call fills the set, and only this thread's mask changes.
        unsafe {
            libc::sigfillset(signals.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), std::ptr::null_mut());
        }
        body()
    });
    thread.map(drop)
}

/// The path from which the server loaded this module.
pub fn get_module_path() -> Vec<u8> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success the call fills `info`, whose file name lives as long as this library.
    unsafe {
        if libc::dladdr(get_module_path as *const _, info.as_mut_ptr()) == 0 {
            return Vec::new();
        }
        CStr::from_ptr(info.assume_init().dli_fname).to_bytes().into()
    }
}
