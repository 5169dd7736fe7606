//! The `safestr` section of `INFO`.

use std::ffi::c_int;

use crate::host::{Ctx, EntryPoint, OK, catch_panic, raw, to_c_string};

pub trait InfoProvider {
    /// The server prefixes each name with `safestr_`. redis-py misparses `,`, `=` or `:` in values.
    fn get_fields(ctx: &mut Ctx) -> Vec<(&'static str, String)>;
}

pub fn register_section<P: InfoProvider>(ctx: &Ctx) {
    // SAFETY: the context is alive, and the callback stays valid, as the module is never unloaded.
    unsafe { api!(RedisModule_RegisterInfoFunc)(ctx.as_raw(), Some(on_info::<P>)) };
}

unsafe extern "C" fn on_info<P: InfoProvider>(info: *mut raw::RedisModuleInfoCtx, is_crash: c_int) {
    // SAFETY: the server holds its lock, passes a live context, and copies the strings.
    catch_panic(EntryPoint::Info, || unsafe {
        // A crash report is written by a signal handler, which may have interrupted this module.
        if is_crash == 0 && api!(RedisModule_InfoAddSection)(info, c"".as_ptr()) == OK {
            for (name, value) in P::get_fields(Ctx::from_detached()) {
                let (name, value) = (to_c_string(name), to_c_string(&value));
                api!(RedisModule_InfoAddFieldCString)(info, name.as_ptr(), value.as_ptr());
            }
        }
    });
}
