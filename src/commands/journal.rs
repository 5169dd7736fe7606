//! `SAFE.JOURNAL`: lets `safestr undo` read this node's undo journal, one file at a time.

use std::io;
use std::sync::mpsc::{Receiver, TryRecvError};

use safestr_core::engine::Step;
use safestr_core::keyspace::scan::Progress;
use safestr_journal::{JournalListing, PrimaryId};

use super::prelude::*;
use crate::hooks::background::{self, Job, JobKind, JobStatus};
use crate::hooks::engine::Engine;
use crate::hooks::primary_ids;
use crate::journal::get_journal;

pub struct Journal;

/// Waits for the journal's thread, which does all disk I/O.
struct ReadJob<T> {
    receiver: Receiver<io::Result<T>>,
    create_reply: fn(&Ctx, T) -> Reply,
}

impl Command for Journal {
    const SPEC: Spec = Spec {
        name: "safe.journal",
        since_version: c"0.3.0",
        summary: c"Lists the files of the undo journal, or returns one. Blocks only its caller.",
        complexity: c"O(N) in the size of the journal, in the background.",
        arity: -1,
        flags: "admin deny-script",
        args: &[Arg::new_string(c"file").optional()],
        ..ADMIN_SPEC
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.authorize_report()?;
        let job: Box<dyn Job> = match &args[1..] {
            [] => {
                primary_ids::record_current_ids(ctx);
                let receiver = get_journal(ctx).request_listing();
                Box::new(ReadJob { receiver, create_reply: create_listing_reply })
            }
            [name] => {
                let receiver = get_journal(ctx).request_file(name.as_bytes());
                let create_reply = |_: &Ctx, file: Option<_>| file.map_or(Reply::Nil, Reply::Bulk);
                Box::new(ReadJob { receiver, create_reply })
            }
            _ => return Err(StringError::Syntax.into()),
        };
        background::start_job(ctx, job, "SAFE.JOURNAL cannot run in MULTI or a script")
    }
}

impl<T> Job for ReadJob<T> {
    fn run_step(&mut self, _: &mut Engine, ctx: &mut Ctx) -> Result<JobStatus> {
        let value = match self.receiver.try_recv() {
            Err(TryRecvError::Empty) => return Ok(JobStatus::Running(Step::Idle)),
            result => result.map_err(|_| Error::Internal)?.map_err(Error::Journal)?,
        };
        Ok(JobStatus::Done((self.create_reply)(ctx, value)))
    }

    fn get_progress(&self) -> (JobKind, Progress) {
        (JobKind::JournalRead, Progress::default())
    }
}

fn create_listing_reply(ctx: &Ctx, listing: JournalListing) -> Reply {
    let status = get_journal(ctx).update_status(listing.status);
    let (mut own_ids, mut peer_ids) = (Vec::new(), Vec::new());
    for id in listing.primary_ids {
        match id {
            PrimaryId::Own(id) => own_ids.push(Reply::from_bytes(id)),
            PrimaryId::Peer(id) => peer_ids.push(Reply::from_bytes(id)),
        }
    }
    let to_pair = |(name, len)| Reply::Array(vec![Reply::from_bytes(name), Reply::from_count(len)]);
    Reply::Map(vec![
        ("files", Reply::Array(listing.files.into_iter().map(to_pair).collect())),
        ("since", Reply::from_optional_integer(status.oldest_record_time)),
        ("gap", Reply::Integer(status.has_gap.into())),
        ("was-replica", Reply::Integer(status.was_replica.into())),
        ("ids", Reply::Array(own_ids)),
        ("peers", Reply::Array(peer_ids)),
    ])
}
