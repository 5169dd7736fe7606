//! Subscribes to keyspace events, and raises those of the module's own writes.
//!
//! The server spends about 100 ns on each event that it passes to a module, whatever the key, and
//! cannot end a subscription. So the module subscribes only to the classes that the rules need.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};

use redis_module::raw::RedisModuleEvent;
use safestr_core::keyspace::Name;
use safestr_core::keyspace::event::{EventSupport, KeyEvent, KeyEventType};
use safestr_core::types::{Db, KeyType, KeyTypeSet};

use crate::error::{Error, Result};
use crate::host::{
    Ctx, CtxPtr, EntryPoint, Global, OK, OwnedStr, SERVER, Str, StrPtr, catch_panic, get_errno,
    raw, static_str,
};

const NEW_CLASS: c_int = raw::REDISMODULE_NOTIFY_NEW;
const OVERWRITTEN_CLASS: c_int = raw::REDISMODULE_NOTIFY_OVERWRITTEN;
const GENERIC_CLASS: c_int = raw::REDISMODULE_NOTIFY_GENERIC;
const EVICTED_CLASS: c_int = raw::REDISMODULE_NOTIFY_EVICTED;
const EXPIRED_CLASS: c_int = raw::REDISMODULE_NOTIFY_EXPIRED;
/// Redis 8.8 has this class, but the bindings lack it.
const ARRAY: c_int = 1 << 23;
/// No server raises events of this class, so only the probe uses it.
const PROBE_CLASS: c_int = 1 << 30;

const NAMED_CLASSES: [(&str, c_int); 5] = [
    ("new", NEW_CLASS),
    ("overwritten", OVERWRITTEN_CLASS),
    ("generic", GENERIC_CLASS),
    ("evicted", EVICTED_CLASS),
    ("expired", EXPIRED_CLASS),
];

/// The class and name of an event.
pub type Event = (c_int, &'static CStr);

pub trait KeyListener {
    /// Returns whether it has fully handled an event in the context's database.
    fn try_fast_path(ctx: &mut Ctx, key: &Str, event_type: KeyEventType) -> bool;
    fn handle_event(ctx: &mut Ctx, event: &KeyEvent<Str>);
}

/// Whether the `KeyListener`, besides all other subscribers, receives an event of the module.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NotificationScope {
    /// It does, even if the server cannot safely deliver the event's class.
    All,
    /// It does if it is subscribed to the event's class.
    Subscribed,
    /// It does not, because the engine made the change.
    External,
}

type EventHandler = fn(&mut Ctx, &KeyEvent<Str>);

struct State {
    /// The `KeyListener`, as the module calls it and as the server does.
    handler: Cell<EventHandler>,
    callback: Cell<raw::RedisModuleNotificationFunc>,
    event_support: Cell<EventSupport>,
    subscribed_classes: Cell<c_int>,
    has_unlink_events: Cell<bool>,
    /// No other module has been loaded, except Redis 8's built-in `vectorset`.
    is_only_module: Cell<bool>,
    /// The address of a key name whose events the listener does not receive.
    muted_key: Cell<usize>,
}

static STATE: Global<State> = Global::new(State {
    handler: Cell::new(|_, _| {}),
    callback: Cell::new(None),
    event_support: Cell::new(EventSupport::Full),
    subscribed_classes: Cell::new(0),
    has_unlink_events: Cell::new(false),
    is_only_module: Cell::new(false),
    muted_key: Cell::new(0),
});

impl Ctx {
    /// Returns which events are safe. `probe` names a command that calls `raise_probe_event`.
    pub fn set_key_listener<L: KeyListener>(&mut self, probe: &CStr) -> Result<EventSupport> {
        let event_support = match get_supported_classes() & NEW_CLASS {
            _ if self.has_event_bug(probe)? => EventSupport::TypesOnly,
            0 => EventSupport::NoNewKeys,
            _ => EventSupport::Full,
        };
        let state = STATE.get(self);
        state.event_support.set(event_support);
        state.handler.set(L::handle_event);
        state.callback.set(Some(on_keyspace_event::<L>));
        state.subscribed_classes.set(0);
        Ok(event_support)
    }

    /// Some Valkey releases leave a client in the database of the last event that a module
    /// received. `MOVE` and `COPY … DB` then change their client's database, and replicas diverge.
    fn has_event_bug(&mut self, probe_command: &CStr) -> Result<bool> {
        unsafe extern "C" fn on_probe(_: CtxPtr, _: c_int, _: *const c_char, _: StrPtr) -> c_int {
            OK
        }
        if !SERVER.may_have_event_bug() || self.select_db(1).is_none() {
            return Ok(false);
        }
        let ctx = self.as_detached().as_raw();
        // SAFETY: the context is alive, the format takes no arguments, and the reply is freed once.
        unsafe {
            let status =
                api!(RedisModule_SubscribeToKeyspaceEvents)(ctx, PROBE_CLASS, Some(on_probe));
            let reply = api!(RedisModule_Call)(ctx, probe_command.as_ptr(), c"".as_ptr());
            if status != OK || reply.is_null() {
                return Err(Error::Subscribe(format!("a test event (error {})", get_errno())));
            }
            let is_db_changed = api!(RedisModule_CallReplyInteger)(reply) != 1;
            api!(RedisModule_FreeCallReply)(reply);
            Ok(is_db_changed)
        }
    }

    /// Raises an event in another database, and returns whether the client's database is unchanged.
    pub fn raise_probe_event(&mut self) -> bool {
        let (db, key) = (self.get_db(), OwnedStr::new(b""));
        let other_ctx = self.select_db(i32::from(db == 0)).map(|ctx| ctx.as_raw());
        // SAFETY: both contexts and the key are alive.
        unsafe {
            let notify = api!(RedisModule_NotifyKeyspaceEvent);
            other_ctx.map(|ctx| notify(ctx, PROBE_CLASS, c"probe".as_ptr(), key.as_raw()));
            let is_db_unchanged = self.get_db() == db;
            api!(RedisModule_SelectDb)(self.as_raw(), db);
            is_db_unchanged
        }
    }

    /// Subscribes to the events that rules for `types` need. `renew_types` have a `renew` rule.
    pub fn subscribe_types(
        &mut self,
        types: KeyTypeSet,
        renew_types: KeyTypeSet,
        audit_types: KeyTypeSet,
    ) -> Result<()> {
        let state = STATE.get(self);
        let required_classes = match state.event_support.get() {
            _ if types == KeyTypeSet::NONE => 0,
            EventSupport::TypesOnly => get_classes(types),
            // Without `new`, the key count shows whether another module's command created its key.
            EventSupport::NoNewKeys if types.contains(KeyType::Other) => {
                GENERIC_CLASS | EVICTED_CLASS | EXPIRED_CLASS | get_classes(types)
            }
            // `overwritten` avoids an event for each update in place. Hashes may lose field TTLs.
            _ if SERVER.redis_version >= (8, 6, 0) => {
                let hash_type = types.intersection(KeyTypeSet::NONE.with_type(KeyType::Hash));
                NEW_CLASS
                    | GENERIC_CLASS
                    | EVICTED_CLASS
                    | OVERWRITTEN_CLASS
                    | get_classes(renew_types.union(hash_type))
            }
            _ => NEW_CLASS | GENERIC_CLASS | EVICTED_CLASS | get_classes(types),
        };
        // `audit` rules observe expirations. `MOVE` can raise one in another database, which is unsafe
        // where generic events are.
        let observes_expirations =
            audit_types != KeyTypeSet::NONE && state.event_support.get() != EventSupport::TypesOnly;
        let required_classes =
            required_classes | if observes_expirations { EXPIRED_CLASS } else { 0 };
        let added_classes =
            required_classes & get_supported_classes() & !state.subscribed_classes.get();
        let (ctx, callback) = (self.as_detached().as_raw(), state.callback.get());
        // SAFETY: the context is alive, and the module with its callback is never unloaded.
        let subscribe =
            || unsafe { api!(RedisModule_SubscribeToKeyspaceEvents)(ctx, added_classes, callback) };
        if added_classes != 0 && subscribe() != OK {
            let class_names = list_class_names(added_classes).join(" ");
            return Err(Error::Subscribe(format!("the events {class_names}")));
        }
        state.subscribed_classes.update(|classes| classes | added_classes);
        Ok(())
    }

    pub fn list_subscribed_classes(&self) -> Vec<&'static str> {
        list_class_names(STATE.get(self).subscribed_classes.get())
    }

    /// A `callback` of `None` ends the subscription.
    pub(in crate::host) fn subscribe_to_server_event(
        &mut self,
        id: u64,
        callback: raw::RedisModuleEventCallback,
    ) -> Result<()> {
        let (ctx, event) = (self.as_detached().as_raw(), RedisModuleEvent { id, dataver: 1 });
        // SAFETY: as in `subscribe_types`.
        let status = unsafe { api!(RedisModule_SubscribeToServerEvent)(ctx, event, callback) };
        if status == OK { Ok(()) } else { Err(Error::Subscribe(format!("the server event {id}"))) }
    }

    /// This server event has its own client, so it is safe where generic events are not.
    #[inline]
    pub fn subscribe_to_unlinks(&mut self, is_enabled: bool) -> Result<()> {
        if STATE.get(self).has_unlink_events.replace(is_enabled) == is_enabled {
            return Ok(());
        }
        self.subscribe_to_server_event(raw::REDISMODULE_EVENT_KEY, is_enabled.then_some(on_unlink))
    }

    #[inline]
    pub fn is_only_module(&self) -> bool {
        STATE.get(self).is_only_module.get()
    }

    pub(in crate::host) fn set_only_module(&self, is_only_module: bool) {
        STATE.get(self).is_only_module.set(is_only_module);
    }

    /// Whether `notify-keyspace-events` includes this class.
    #[inline]
    pub(in crate::host) fn publishes_events(&self, class: c_int) -> bool {
        // SAFETY: takes no arguments.
        unsafe { api!(RedisModule_GetNotifyKeyspaceEvents)() & class != 0 }
    }

    /// Runs `operation` without passing its events on `key` to the listener.
    #[inline]
    pub(in crate::host) fn run_muted<T>(&self, key: &Str, operation: impl FnOnce() -> T) -> T {
        let previous_key = STATE.get(self).muted_key.replace(key.get_address());
        let result = operation();
        STATE.get(self).muted_key.set(previous_key);
        result
    }

    /// The event goes through the server only if a client or another module may be subscribed.
    #[inline]
    pub(in crate::host) fn raise_event(
        &mut self,
        event: Event,
        key: &Str,
        scope: NotificationScope,
    ) {
        let (state, ctx, class, name) = (STATE.get(self), self.as_raw(), event.0, event.1.as_ptr());
        if !state.is_only_module.get() || self.publishes_events(class) {
            // SAFETY: the context, the name and the key are alive.
            self.run_muted(key, || unsafe {
                api!(RedisModule_NotifyKeyspaceEvent)(ctx, class, name, key.as_raw())
            });
        }
        let class_mask = match scope {
            NotificationScope::All => !0,
            NotificationScope::Subscribed => class,
            NotificationScope::External => 0,
        };
        if state.subscribed_classes.get() & class_mask != 0 {
            let callback = state.callback.get().expect("a subscription has a listener");
            // SAFETY: the context, the name and the key are alive.
            unsafe { callback(ctx, class, name, key.as_raw()) };
        }
    }

    #[cold]
    #[inline(never)]
    fn dispatch_event(&mut self, key: &Str, name: &CStr) {
        if let Some(event_type) = KeyEventType::parse_name(name.to_bytes()) {
            self.notify_listener(key, name.to_bytes(), event_type);
        }
    }

    #[inline(never)]
    fn notify_listener(&mut self, key: &Str, name: &[u8], event_type: KeyEventType) {
        use KeyEventType::{GenericWrite, New, Removed};
        let may_be_in_other_db = matches!(event_type, New | GenericWrite | Removed);
        let db = if may_be_in_other_db { self.get_event_db() } else { self.get_db() };
        STATE.get(self).handler.get()(self, &KeyEvent { db, key, event_type, name });
    }

    /// In a transaction, Valkey 9.1 reports the client's database even for an event that `MOVE` or
    /// `COPY` raises in another. A key handle has the right one, even if its key does not exist.
    #[inline(never)]
    fn get_event_db(&mut self) -> Db {
        if SERVER.valkey_version < Some((9, 1, 0)) || !self.get_state().is_in_exec {
            return self.get_db();
        }
        let flags = (raw::REDISMODULE_WRITE | raw::REDISMODULE_OPEN_KEY_NOEFFECTS) as c_int;
        // SAFETY: opening for writing always returns a handle, which is closed here.
        unsafe {
            let handle =
                api!(RedisModule_OpenKey)(self.as_raw(), static_str!(self, "").as_raw(), flags);
            let db = api!(RedisModule_GetDbIdFromModuleKey)(handle);
            api!(RedisModule_CloseKey)(handle);
            db
        }
    }
}

unsafe extern "C" fn on_keyspace_event<L: KeyListener>(
    ctx: CtxPtr,
    _class: c_int,
    name: *const c_char,
    key: StrPtr,
) -> c_int {
    // SAFETY: the server passes a live context and key.
    let (ctx, key) = unsafe { (Ctx::from_raw(ctx), Str::from_raw(key)) };
    let has_name = |text: &CStr| {
        let mut bytes = text.to_bytes_with_nul().iter().enumerate();
        // SAFETY: `name` ends in a NUL, and the comparison stops there at the latest.
        bytes.all(|(index, &byte)| unsafe { *name.add(index) } as u8 == byte)
    };
    if STATE.get(ctx).muted_key.get() != key.get_address() {
        catch_panic(EntryPoint::Event, || {
            let common_event =
                KeyEventType::COMMON_EVENTS.into_iter().find(|(text, _)| has_name(text));
            match common_event {
                Some((_, event_type)) if L::try_fast_path(ctx, key, event_type) => {}
                Some((name, event_type)) => ctx.notify_listener(key, name.to_bytes(), event_type),
                // SAFETY: `name` is a live C string.
                None => ctx.dispatch_event(key, unsafe { CStr::from_ptr(name) }),
            }
        });
    }
    OK
}

unsafe extern "C" fn on_unlink(ctx: CtxPtr, _: RedisModuleEvent, subevent: u64, data: *mut c_void) {
    let is_replaced = subevent == raw::REDISMODULE_SUBEVENT_KEY_OVERWRITTEN;
    // SAFETY: the server passes a live context in the key's database, and this event's data.
    catch_panic(EntryPoint::Event, || unsafe {
        let key = (*data.cast::<raw::RedisModuleKeyInfo>()).key;
        let key = Str::from_raw(api!(RedisModule_GetKeyNameFromModuleKey)(key).cast_mut());
        let event_type = if is_replaced { KeyEventType::Unlinked } else { KeyEventType::Removed };
        let ctx = Ctx::from_raw(ctx);
        if STATE.get(ctx).muted_key.get() != key.get_address() {
            let is_expired = subevent == raw::REDISMODULE_SUBEVENT_KEY_EXPIRED;
            ctx.notify_listener(key, if is_expired { b"expired" } else { b"" }, event_type);
        }
    });
}

fn get_supported_classes() -> c_int {
    // SAFETY: takes no arguments.
    unsafe { api!(RedisModule_GetKeyspaceNotificationFlagsAll)() }
}

fn list_class_names(classes: c_int) -> Vec<&'static str> {
    let get_type_class = |key_type: KeyType| (key_type.name(), get_class(key_type));
    let all_classes = NAMED_CLASSES.into_iter().chain(KeyType::ALL.map(get_type_class));
    all_classes.filter(|(_, class)| classes & class != 0).map(|(name, _)| name).collect()
}

fn get_classes(types: KeyTypeSet) -> c_int {
    types.iter().map(get_class).fold(0, |classes, class| classes | class)
}

fn get_class(key_type: KeyType) -> c_int {
    match key_type {
        KeyType::String => raw::REDISMODULE_NOTIFY_STRING,
        KeyType::List => raw::REDISMODULE_NOTIFY_LIST,
        KeyType::Set => raw::REDISMODULE_NOTIFY_SET,
        KeyType::ZSet => raw::REDISMODULE_NOTIFY_ZSET,
        KeyType::Hash => raw::REDISMODULE_NOTIFY_HASH,
        KeyType::Stream => raw::REDISMODULE_NOTIFY_STREAM,
        KeyType::Other if SERVER.is_valkey() => raw::REDISMODULE_NOTIFY_MODULE,
        KeyType::Other => raw::REDISMODULE_NOTIFY_MODULE | ARRAY,
    }
}
