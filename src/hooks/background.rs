//! Schedules repairs, the sweep and the jobs of blocked clients, in slices of about a millisecond.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use safestr_core::engine::Step;
use safestr_core::keyspace::scan::Progress;
use safestr_core::types::Millis;

use super::engine::{Engine, with_engine};
use super::policy_sync;
use crate::error::{Error, Result};
use crate::host::callbacks::timer::NextRun;
use crate::host::clients::blocked::BlockedClient;
use crate::host::{Ctx, Global, LazyGlobal, Reply, SERVER, get_uptime};

/// Slices are at least a millisecond apart, so they take a little over half of the server's time.
const SLICE_DURATION: Duration = Duration::from_micros(1_250);
/// While repairs are behind, clients get this many times as much time as repairs.
const CLIENT_TO_REPAIR_TIME_RATIO: u32 = 3;
const MAX_REPAIR_DURATION: Duration = SLICE_DURATION.saturating_mul(10);
const MAX_JOB_COUNT: usize = 16;
/// The delay until an idle job runs again.
const POLL_INTERVAL_MS: Millis = 5;

/// Work that a blocked client waits for.
pub trait Job {
    /// Does a few microseconds of work, with at most one write.
    fn run_step(&mut self, engine: &mut Engine, ctx: &mut Ctx) -> Result<JobStatus>;
    fn get_progress(&self) -> (JobKind, Progress);
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobKind {
    Audit,
    Undo,
    JournalRead,
}

pub enum JobStatus {
    Running(Step),
    Done(Reply),
}

/// A slice may span many timer calls, as each replicated write can end a call.
#[derive(Clone, Copy)]
struct Slice {
    repair_end_time: Instant,
    end_time: Instant,
    /// Whether each of the three kinds of work may have pending steps.
    has_repairs: bool,
    has_sweep: bool,
    has_job: bool,
    /// The sweep and the jobs get one step even if repairs have used the whole slice.
    has_run_scan_step: bool,
}

#[derive(Default)]
struct Scheduler {
    slice: Cell<Option<Slice>>,
    /// The end of the last slice, if it left repairs that were due.
    backlog_start_time: Cell<Option<Instant>>,
    /// Scheduled round-robin, one slice each.
    jobs: RefCell<VecDeque<(BlockedClient, Box<dyn Job>)>>,
}

static SCHEDULER: LazyGlobal<Scheduler> = Global::new_lazy();

/// Blocks the client until the job is done. `block_error` is the error in a `MULTI` or a script.
pub fn start_job(ctx: &mut Ctx, job: Box<dyn Job>, block_error: &'static str) -> Result<Reply> {
    let mut jobs = SCHEDULER.get(ctx).jobs.try_borrow_mut().map_err(|_| Error::EngineBusy)?;
    if jobs.len() >= MAX_JOB_COUNT {
        return Err(Error::Usage("too many audits are running; try again when one has finished"));
    }
    jobs.push_back((ctx.block_client().ok_or(Error::Usage(block_error))?, job));
    ctx.schedule_worker(get_uptime());
    Ok(Reply::Deferred)
}

/// The progress of each running job of this kind.
pub fn list_progress(ctx: &Ctx, kind: JobKind) -> Vec<Progress> {
    let jobs = SCHEDULER.get(ctx).jobs.borrow();
    let all_progress = jobs.iter().map(|(_, job)| job.get_progress());
    all_progress.filter_map(|(job_kind, progress)| (job_kind == kind).then_some(progress)).collect()
}

pub(super) fn run_slice(ctx: &mut Ctx) -> NextRun {
    let scheduler = SCHEDULER.get(ctx);
    let next_run = with_engine(ctx, |engine, ctx| {
        let saved_slice = scheduler.slice.take();
        let mut slice = saved_slice.unwrap_or_else(|| scheduler.begin_slice(engine, ctx));
        engine.check_role(ctx);
        // A timer call costs more than a write, so writes are split only for a replica or an AOF.
        let splits_writes =
            SERVER.wraps_timers_in_multi() && (policy_sync::has_replicas(ctx) || ctx.has_aof());
        while let Some(step) = scheduler.run_step(&mut slice, engine, ctx) {
            if step == Step::MayHaveWritten && splits_writes {
                scheduler.slice.set(Some(slice));
                return NextRun::Immediate;
            }
        }
        NextRun::Scheduled(scheduler.end_slice(slice, engine, ctx))
    });
    next_run.unwrap_or(NextRun::Scheduled(Some(get_uptime())))
}

impl Scheduler {
    fn begin_slice(&self, engine: &mut Engine, ctx: &mut Ctx) -> Slice {
        engine.begin_slice(ctx);
        // If clients occupy the server for long intervals, repairs need longer slices too.
        let now = Instant::now();
        let client_time =
            self.backlog_start_time.take().map_or(Duration::ZERO, |start_time| now - start_time);
        let repair_time = client_time / CLIENT_TO_REPAIR_TIME_RATIO;
        Slice {
            repair_end_time: now + repair_time.clamp(SLICE_DURATION, MAX_REPAIR_DURATION),
            end_time: now + SLICE_DURATION,
            has_repairs: true,
            has_sweep: true,
            has_job: true,
            has_run_scan_step: false,
        }
    }

    /// Returns `None` when the slice is over.
    fn run_step(&self, slice: &mut Slice, engine: &mut Engine, ctx: &mut Ctx) -> Option<Step> {
        let step = engine.process_excess_entry(ctx);
        if step != Step::Idle {
            return Some(step);
        }
        let now = Instant::now();
        if slice.has_repairs && now < slice.repair_end_time {
            let step = engine.process_due_entry(ctx);
            slice.has_repairs = step != Step::Idle;
            return Some(step);
        }
        if (slice.has_run_scan_step && now >= slice.end_time) || !(slice.has_sweep || slice.has_job)
        {
            return None;
        }
        // While both have work, the sweep and the jobs alternate every millisecond.
        let (step, has_work) = if !slice.has_sweep || (slice.has_job && get_uptime() % 2 == 0) {
            (self.run_job_step(engine, ctx), &mut slice.has_job)
        } else {
            (engine.run_scan_step(ctx), &mut slice.has_sweep)
        };
        *has_work = step != Step::Idle;
        slice.has_run_scan_step = step != Step::Idle;
        Some(step)
    }

    fn run_job_step(&self, engine: &mut Engine, ctx: &mut Ctx) -> Step {
        // If the job panics, it is dropped, and its client gets an error.
        let Some((mut client, mut job)) = self.jobs.borrow_mut().pop_front() else {
            return Step::Idle;
        };
        if !client.is_waiting() {
            return Step::Progressed;
        }
        match job.run_step(engine, ctx) {
            Ok(JobStatus::Running(step)) => {
                self.jobs.borrow_mut().push_front((client, job));
                return step;
            }
            Ok(JobStatus::Done(reply)) => client.result = Ok(reply),
            Err(error) => client.result = Err(error),
        }
        Step::Progressed
    }

    /// Returns the uptime at which the next slice is due.
    fn end_slice(&self, slice: Slice, engine: &mut Engine, ctx: &mut Ctx) -> Option<Millis> {
        let mut jobs = self.jobs.borrow_mut();
        let rotation = jobs.len().min(1);
        jobs.rotate_left(rotation);
        self.backlog_start_time.set(slice.has_repairs.then(Instant::now));
        let job_delay = if slice.has_job { 0 } else { POLL_INTERVAL_MS };
        let job_time = (!jobs.is_empty()).then(|| get_uptime() + job_delay);
        let repair_time = slice.has_repairs.then_some(0);
        [engine.end_slice(ctx), job_time, repair_time].into_iter().flatten().min()
    }
}
