//! The module's timers: one for background work, and one for the end of an event loop iteration.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

use safestr_core::types::Millis;

use crate::host::{Ctx, CtxPtr, EntryPoint, Global, catch_panic, get_uptime, raw};

/// The delay after a panic until the worker runs again.
const RETRY_DELAY_MS: Millis = 1_000;
/// The server fires, in one pass, every timer that was due when the pass began. A timer with this
/// delay therefore fires before any client runs, unless the pass has already taken as long.
const BACKDATED_DELAY_MS: Millis = -20;
/// A timer that is later than this is waiting for a wall clock that has stepped back.
const MAX_LATENESS_MS: Millis = 50;

pub enum NextRun {
    /// In a new timer call, at once. The server wraps the writes of one call in a `MULTI`.
    Immediate,
    /// At this uptime, or never.
    Scheduled(Option<Millis>),
}

type TimerId = raw::RedisModuleTimerID;
type Worker = fn(&mut Ctx) -> NextRun;
type Callback = fn(&mut Ctx);

static WORKER: Global<Cell<Worker>> = Global::new(Cell::new(|_| NextRun::Scheduled(None)));
/// The worker's timer, and the uptime at which it is due.
static WORKER_TIMER: Global<Cell<Option<(TimerId, Millis)>>> = Global::new(Cell::new(None));
/// Whether the worker last returned `NextRun::Immediate`.
static IS_TIMER_BACKDATED: Global<Cell<bool>> = Global::new(Cell::new(false));
/// The timer of `run_after_commands`, with its callback.
static CALLBACK_TIMER: Global<Cell<Option<(TimerId, Callback)>>> = Global::new(Cell::new(None));

impl Ctx {
    /// Runs `callback` once the server has run the commands that it has read.
    #[inline]
    pub fn run_after_commands(&mut self, callback: Callback) {
        let timer = CALLBACK_TIMER.get(self);
        if timer.get().is_none() {
            timer.set(Some((self.create_timer(0, Some(on_callback_timer)), callback)));
        }
    }

    pub fn set_worker(&self, worker: Worker) {
        WORKER.get(self).set(worker);
    }

    /// Ensures that the worker runs no later than at the uptime `due_time`.
    #[inline]
    pub fn schedule_worker(&mut self, due_time: Millis) {
        if WORKER_TIMER.get(self).get().is_none_or(|(_, armed_time)| due_time < armed_time) {
            self.arm_worker_timer(due_time, (due_time - get_uptime()).max(0));
        }
    }

    /// Module timers use the wall clock. The server's cron, which calls this, does not.
    pub(super) fn rearm_overdue_timers(&mut self) {
        if let Some((id, callback)) = CALLBACK_TIMER.get(self).take() {
            // SAFETY: the detached context is alive, and this timer is not firing.
            unsafe { api!(RedisModule_StopTimer)(self.as_detached().as_raw(), id, null_mut()) };
            self.run_after_commands(callback);
        }
        if let Some((_, due_time)) = WORKER_TIMER.get(self).get()
            && due_time + MAX_LATENESS_MS < get_uptime()
        {
            self.arm_worker_timer(due_time, 0);
        }
    }

    fn arm_worker_timer(&mut self, due_time: Millis, delay_ms: Millis) {
        let timer = WORKER_TIMER.get(self);
        if let Some((id, _)) = timer.take() {
            // SAFETY: the detached context is alive, and a firing timer is never in `WORKER_TIMER`.
            unsafe { api!(RedisModule_StopTimer)(self.as_detached().as_raw(), id, null_mut()) };
        }
        timer.set(Some((self.create_timer(delay_ms, Some(on_worker_timer)), due_time)));
    }

    fn create_timer(&mut self, delay_ms: Millis, callback: raw::RedisModuleTimerProc) -> TimerId {
        let ctx = self.as_detached().as_raw();
        // SAFETY: the detached context is alive, and neither callback reads its data.
        unsafe { api!(RedisModule_CreateTimer)(ctx, delay_ms, callback, null_mut()) }
    }
}

unsafe extern "C" fn on_worker_timer(ctx: CtxPtr, _: *mut c_void) {
    // SAFETY: the server passes a live context.
    let ctx = unsafe { Ctx::from_raw(ctx) };
    WORKER_TIMER.get(ctx).set(None);
    let next_run = catch_panic(EntryPoint::Timer, || WORKER.get(ctx).get()(ctx));
    catch_panic(EntryPoint::Rearm, || {
        let is_immediate = matches!(next_run, Some(NextRun::Immediate));
        let was_timer_backdated = IS_TIMER_BACKDATED.get(ctx).replace(is_immediate);
        match next_run {
            Some(NextRun::Immediate) => ctx.arm_worker_timer(get_uptime(), BACKDATED_DELAY_MS),
            // Clients get at least a millisecond between two slices.
            Some(NextRun::Scheduled(Some(time))) => ctx.schedule_worker(time.max(get_uptime() + 1)),
            // A backdated timer makes the server create a new event for its module timers. It loses
            // its reference to that event if no timer is left at the end of the pass.
            Some(NextRun::Scheduled(None)) if !was_timer_backdated => {}
            _ => ctx.schedule_worker(get_uptime() + RETRY_DELAY_MS),
        }
    });
}

unsafe extern "C" fn on_callback_timer(ctx: CtxPtr, _: *mut c_void) {
    // SAFETY: the server passes a live context.
    let ctx = unsafe { Ctx::from_raw(ctx) };
    let timer = CALLBACK_TIMER.get(ctx).take();
    catch_panic(EntryPoint::Timer, || timer.map(|(_, callback)| callback(ctx)));
}
