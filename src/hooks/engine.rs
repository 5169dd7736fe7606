//! The module's single engine.
//!
//! A call from the engine to the server may re-enter the module: a key expires when it is read, or
//! another module reacts to a repair. The engine is borrowed then, so such events are deferred.

use std::cell::{LazyCell, RefCell, RefMut};
use std::rc::Rc;

use safestr_core::keyspace::event::{EventSupport, KeyEvent, KeyEventType, ServerEvent};
use safestr_core::policy::Policy;

use crate::error::{Error, Result};
use crate::host::server::subscription::KeyListener;
use crate::host::{Ctx, Global, OwnedStr, Str};

pub type Engine = safestr_core::engine::Engine<Ctx>;
type DeferredEvent = Box<dyn FnOnce(&mut Engine, &mut Ctx)>;

static ENGINE: Global<LazyCell<RefCell<Engine>>> =
    Global::new(LazyCell::new(|| RefCell::new(Engine::new(EventSupport::Full))));
static DEFERRED_EVENTS: Global<RefCell<Vec<DeferredEvent>>> = Global::new(RefCell::new(Vec::new()));

pub(super) fn reset_engine(ctx: &Ctx, event_support: EventSupport) {
    ENGINE.get(ctx).replace(Engine::new(event_support));
}

/// `None` only for a command that another module calls while the engine is running. If the engine
/// may have called the server, the borrow must end in `release_engine`.
#[inline(always)]
pub(super) fn borrow_engine(ctx: &Ctx) -> Option<RefMut<'static, Engine>> {
    ENGINE.get(ctx).try_borrow_mut().ok()
}

#[inline(always)]
pub(super) fn release_engine(ctx: &mut Ctx, mut engine: RefMut<Engine>) {
    while !DEFERRED_EVENTS.get(ctx).borrow().is_empty() {
        run_deferred_events(&mut engine, ctx);
    }
}

#[inline]
pub fn with_engine<T>(ctx: &mut Ctx, body: impl FnOnce(&mut Engine, &mut Ctx) -> T) -> Result<T> {
    let mut engine = borrow_engine(ctx).ok_or(Error::EngineBusy)?;
    let result = body(&mut engine, ctx);
    release_engine(ctx, engine);
    Ok(result)
}

#[cold]
fn run_deferred_events(engine: &mut Engine, ctx: &mut Ctx) {
    DEFERRED_EVENTS.get(ctx).take().into_iter().for_each(|handle_event| handle_event(engine, ctx));
}

pub fn get_policy(ctx: &mut Ctx) -> Result<Rc<Policy>> {
    with_engine(ctx, |engine, _| engine.policy().clone())
}

pub(super) struct EngineListener;

impl KeyListener for EngineListener {
    #[inline(always)]
    fn try_fast_path(ctx: &mut Ctx, key: &Str, event_type: KeyEventType) -> bool {
        let Some(mut engine) = borrow_engine(ctx) else { return false };
        engine.try_fast_path(ctx, key, event_type, |ctx| ctx.get_db())
    }

    fn handle_event(ctx: &mut Ctx, event: &KeyEvent<Str>) {
        if with_engine(ctx, |engine, ctx| engine.handle_key_event(ctx, event)).is_err() {
            defer_key_event(ctx, event);
        }
    }
}

#[cold]
fn defer_key_event(ctx: &Ctx, event: &KeyEvent<Str>) {
    let (key, name) = (OwnedStr::new(event.key.as_bytes()), event.name.to_vec());
    let KeyEvent { db, event_type, .. } = *event;
    DEFERRED_EVENTS.get(ctx).borrow_mut().push(Box::new(move |engine, ctx| {
        engine.handle_key_event(ctx, &KeyEvent { db, key: &key, event_type, name: &name })
    }));
}

pub(super) fn handle_server_event(ctx: &mut Ctx, event: ServerEvent) {
    let handle_event =
        move |engine: &mut Engine, ctx: &mut Ctx| engine.handle_server_event(ctx, event);
    if with_engine(ctx, handle_event).is_err() {
        DEFERRED_EVENTS.get(ctx).borrow_mut().push(Box::new(handle_event));
    }
}
