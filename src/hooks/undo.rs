//! Runs `SAFE.UNDO` in the background, while its client is blocked.

use std::sync::mpsc::{Receiver, TryRecvError};

use safestr_core::engine::Step;
use safestr_core::engine::undo::{RunMode, Undo, UndoCounts};
use safestr_core::keyspace::scan::Progress;
use safestr_core::types::Millis;
use safestr_journal::PartitionQuery;

use super::background::{self, Job, JobKind, JobStatus};
use super::engine::Engine;
use crate::error::{Error, Result};
use crate::host::{Ctx, Reply, SERVER, log_notice};
use crate::journal::{ReadResult, get_journal};

struct UndoJob {
    undo: Undo<Ctx>,
    /// Identifies the undo in the log.
    description: String,
    state: UndoState,
}

#[derive(Default)]
struct UndoState {
    /// The partition of the journal that is being read.
    pending_read: Option<Receiver<ReadResult>>,
    next_partition: usize,
    partition_count: Option<usize>,
    oldest_record_time: Option<Millis>,
    /// No lost record and no other node's journal can hold more changes.
    is_complete: bool,
    is_finished: bool,
}

pub fn start_undo(ctx: &mut Ctx, undo: Undo<Ctx>, description: String) -> Result<Reply> {
    // Each undo would hold its own partition of the journal in memory.
    if !background::list_progress(ctx, JobKind::Undo).is_empty() {
        return Err(Error::Usage("another undo is running; try again when it has finished"));
    }
    let is_complete = !SERVER.is_cluster && !ctx.is_replica() && !ctx.has_restored_keys();
    let job = UndoJob { undo, description, state: UndoState { is_complete, ..Default::default() } };
    background::start_job(ctx, Box::new(job), "SAFE.UNDO cannot run in MULTI or a script")
}

impl Job for UndoJob {
    fn run_step(&mut self, engine: &mut Engine, ctx: &mut Ctx) -> Result<JobStatus> {
        const IDLE_STATUS: Result<JobStatus> = Ok(JobStatus::Running(Step::Idle));
        let Self { undo, state, .. } = self;
        if let Some(pending_read) = &state.pending_read {
            let (partition, status) = match pending_read.try_recv() {
                Err(TryRecvError::Empty) => return IDLE_STATUS,
                result => result.map_err(|_| Error::Internal)?.map_err(Error::Journal)?,
            };
            (state.pending_read, state.partition_count) = (None, Some(partition.count));
            state.oldest_record_time = state.oldest_record_time.or(status.oldest_record_time);
            let status = get_journal(ctx).update_status(status);
            state.is_complete &= !status.has_gap && !status.was_replica;
            undo.begin_partition(ctx, partition);
        }
        if undo.mode() == RunMode::Apply && !engine.may_write() {
            return if ctx.is_replica() { Err(Error::ReadOnly) } else { IDLE_STATUS };
        }
        if let Some(step) = undo.run_step(ctx, engine.policy()) {
            return Ok(JobStatus::Running(step));
        }
        let (index, count) = (state.next_partition, state.partition_count);
        if count != Some(index) {
            let query = PartitionQuery { index, count, max_bytes: engine.get_memory_budget() };
            state.pending_read = Some(get_journal(ctx).request_partition(query));
            state.next_partition += 1;
            return IDLE_STATUS;
        }
        state.is_finished = true;
        Ok(JobStatus::Done(Reply::Map(vec![
            ("restored", Reply::from_count(undo.counts().restored_count)),
            ("covered", Reply::from_count(undo.counts().covered_count)),
            ("since", Reply::from_optional_integer(state.oldest_record_time)),
            ("complete", Reply::Integer(state.is_complete.into())),
        ])))
    }

    fn get_progress(&self) -> (JobKind, Progress) {
        (JobKind::Undo, self.undo.get_progress())
    }
}

/// An undo whose client disconnects has changed keys too, so it is logged however it ends.
impl Drop for UndoJob {
    fn drop(&mut self) {
        if self.undo.mode() == RunMode::Apply && self.state.next_partition > 0 {
            let UndoCounts { restored_count, covered_count } = self.undo.counts();
            let status = if self.state.is_finished { "finished" } else { "cancelled" };
            log_notice(&format!(
                "{} {status}: restored {restored_count} keys, and left {covered_count} that rules cover; passes: {}",
                self.description, self.state.next_partition
            ));
        }
    }
}
