//! The module's settings in redis.conf and `CONFIG`, on Redis 7.0 and later.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use crate::error::{Error, Result};
use crate::host::{
    Ctx, CtxPtr, ERR, EntryPoint, LazyGlobal, OK, OwnedStr, Str, StrPtr, catch_panic, to_c_string,
};

pub struct Setting {
    /// The server prefixes it with `safestr.`.
    pub name: &'static str,
    pub get: fn(&mut Ctx) -> Vec<u8>,
    /// Validates a value, and changes nothing until the returned function is called.
    pub prepare_value: fn(&mut Ctx, &[u8]) -> Result<ApplyFn>,
}

pub type ApplyFn = Box<dyn FnOnce(&mut Ctx)>;

/// The name and value of each setting that is set but not applied. A `CONFIG SET` that fails on
/// another of its settings sets the old value again, which must have no effect.
type StagedValues = Vec<(&'static str, Vec<u8>, ApplyFn)>;

static STAGED_VALUES: LazyGlobal<RefCell<StagedValues>> = LazyGlobal::new_lazy();
/// Owns the result of `on_get`, which the server borrows.
static RETURNED_VALUE: LazyGlobal<RefCell<Option<OwnedStr>>> = LazyGlobal::new_lazy();

impl Ctx {
    pub fn has_settings(&self) -> bool {
        has_api!(RedisModule_RegisterStringConfig)
    }
}

/// Also applies the values from redis.conf. A setting's default is its current value, and
/// `CONFIG REWRITE` omits a setting that equals its default.
pub fn register_settings(ctx: &mut Ctx, settings: &'static [Setting]) -> Result<()> {
    if !ctx.has_settings() {
        return Ok(());
    }
    STAGED_VALUES.get(ctx).take();
    for setting in settings {
        let default_value = CString::new((setting.get)(ctx)).expect("settings contain no NUL");
        let (name, data) = (to_c_string(setting.name), std::ptr::from_ref(setting).cast_mut());
        let (ctx, name, default_value) = (ctx.as_raw(), name.as_ptr(), default_value.as_ptr());
        // SAFETY: the context is that of the load, and the server copies both strings.
        let status = unsafe {
            let register = api!(RedisModule_RegisterStringConfig);
            register(
                ctx,
                name,
                default_value,
                0,
                Some(on_get),
                Some(on_set),
                Some(on_apply),
                data.cast(),
            )
        };
        (status == OK).then_some(()).ok_or(Error::Register("the settings"))?;
    }
    // SAFETY: the context is that of the load.
    if unsafe { api!(RedisModule_LoadConfigs)(ctx.as_raw()) } != OK {
        return Err(Error::Register("the settings"));
    }
    apply_staged_values(ctx);
    Ok(())
}

unsafe extern "C" fn on_get(_: *const c_char, setting: *mut c_void) -> StrPtr {
    // SAFETY: the server holds its lock, and passes the registered `Setting`.
    let (ctx, setting) = unsafe { (Ctx::from_detached(), &*setting.cast::<Setting>()) };
    RETURNED_VALUE.get(ctx).replace(catch_panic(EntryPoint::Config, || {
        match STAGED_VALUES.get(ctx).borrow().iter().find(|(name, ..)| *name == setting.name) {
            Some((_, value, _)) => OwnedStr::new(value),
            None => OwnedStr::new(&(setting.get)(ctx)),
        }
    }));
    RETURNED_VALUE.get(ctx).borrow().as_deref().map_or(null_mut(), Str::as_raw)
}

unsafe extern "C" fn on_set(
    _: *const c_char,
    value: StrPtr,
    setting: *mut c_void,
    error_out: *mut StrPtr,
) -> c_int {
    // SAFETY: as in `on_get`, and `value` is alive.
    let (ctx, setting, value) =
        unsafe { (Ctx::from_detached(), &*setting.cast::<Setting>(), Str::from_raw(value)) };
    let result = catch_panic(EntryPoint::Config, || {
        let apply_value = (setting.prepare_value)(ctx, value.as_bytes())?;
        let is_changed = value.as_bytes() != (setting.get)(ctx);
        let mut staged_values = STAGED_VALUES.get(ctx).borrow_mut();
        staged_values.retain(|(name, ..)| *name != setting.name);
        staged_values
            .extend(is_changed.then(|| (setting.name, value.as_bytes().to_vec(), apply_value)));
        Ok(())
    });
    let Err(error) = result.unwrap_or(Err(Error::Internal)) else { return OK };
    // SAFETY: `error_out` is writable, and the server takes ownership of the string.
    unsafe { *error_out = OwnedStr::new(error.get_message().as_bytes()).into_raw() };
    ERR
}

unsafe extern "C" fn on_apply(_: CtxPtr, _: *mut c_void, _: *mut StrPtr) -> c_int {
    // SAFETY: the server holds its lock. The context that it passes has no client.
    let ctx = unsafe { Ctx::from_detached() };
    catch_panic(EntryPoint::Config, || apply_staged_values(ctx)).map_or(ERR, |()| OK)
}

fn apply_staged_values(ctx: &mut Ctx) {
    STAGED_VALUES.get(ctx).take().into_iter().for_each(|(_, _, apply_value)| apply_value(ctx));
}
