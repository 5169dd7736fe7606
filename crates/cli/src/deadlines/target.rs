//! Connects to every primary, and runs a pass over them, each on its own thread.

use std::num::NonZeroU32;

use anyhow::{Result, bail};
use safestr_core::types::Db;

use super::Gaps;
use super::layout::{LAYOUT_CHANGED_MESSAGE, Layout};
use super::pass::Pass;
use super::primary::Primary;
use crate::audit::rate_limiter::{InterruptFlag, create_progress_bar};
use crate::audit::shard::run_in_parallel;
use crate::output::{ExitStatus, print_warning};
use crate::server::identity::Role;
use crate::server::login::{Login, Options};
use crate::server::topology::{DiscoveryScope, Member, Topology};

/// The servers and databases that a command operates on.
pub struct Target {
    pub login: Login,
    pub db_filter: Option<Db>,
    pub is_node_only: bool,
    pub interrupt: InterruptFlag,
}

impl Target {
    pub fn new(url: &str, db_option: Option<Db>, options: &Options) -> Result<Self> {
        let login = Login::new(url, options)?;
        let interrupt = InterruptFlag::register_handlers()?;
        Ok(Self {
            db_filter: login.choose_db(db_option)?,
            login,
            is_node_only: options.node_only,
            interrupt,
        })
    }

    /// An error after Ctrl-C is a consequence of the signal.
    pub fn run_interruptibly(
        &self,
        run_command: impl FnOnce() -> Result<ExitStatus>,
    ) -> Result<ExitStatus> {
        match run_command() {
            Err(_) if self.interrupt.is_interrupted() => {
                print_warning("interrupted");
                Ok(ExitStatus::Interrupted)
            }
            result => result,
        }
    }

    /// Prints `gaps` and then `summary`, unless there are none.
    pub fn report_gaps(&self, gaps: &Gaps, summary: &str) -> ExitStatus {
        if gaps.is_empty() {
            return ExitStatus::Success;
        }
        gaps.iter().map(String::as_str).chain([summary]).for_each(print_warning);
        if self.interrupt.is_interrupted() { ExitStatus::Interrupted } else { ExitStatus::Error }
    }

    /// Adds the error of each primary that cannot be used to `gaps`.
    pub fn connect_primaries(&self, gaps: &mut Gaps) -> Result<Vec<Primary>> {
        let (mut primaries, mut extra_members) = (Vec::new(), self.discover_primaries()?);
        for Member { address, node, .. } in self.discover_primaries()? {
            let open_primary = || {
                let index = extra_members.iter().position(|member| member.address == address);
                let Some(index) = index else { bail!(LAYOUT_CHANGED_MESSAGE) };
                Primary::open(
                    address.clone(),
                    [node?, extra_members.remove(index).node?],
                    self.db_filter,
                )
            };
            match open_primary() {
                Ok(primary) => primaries.push(primary),
                Err(error) => _ = gaps.insert(format!("{address}: {error:#}")),
            }
        }
        Ok(primaries)
    }

    fn discover_primaries(&self) -> Result<Vec<Member>> {
        let scope = DiscoveryScope::Shards.apply_node_only(self.is_node_only);
        let mut members = Topology::discover(&self.login, scope)?.members;
        // The server in the URL represents its shard, even if it is a replica.
        if members[0].role == Role::Replica {
            let get_shard_id = |member: &Member| Some(member.shard_primary.as_ref()?.id.clone());
            let all_members = Topology::discover(&self.login, DiscoveryScope::AllNodes)?.members;
            let is_shard_primary = |member: &Member| {
                member.role == Role::Primary && get_shard_id(member) == get_shard_id(&members[0])
            };
            if let Some(member) = all_members.into_iter().find(is_shard_primary) {
                members[0] = member;
            }
        }
        Ok(members)
    }

    /// Runs `process_primary` for each primary, and returns how many keys their writers changed.
    /// An error ends the work on its primary only, and is added to `gaps`.
    pub fn run_pass(
        &self,
        mut primaries: Vec<Primary>,
        progress_template: &'static str,
        rate: Option<NonZeroU32>,
        gaps: &mut Gaps,
        process_primary: impl Fn(&mut Primary, &Pass) -> Result<()> + Sync,
    ) -> u64 {
        let databases = primaries.iter().flat_map(|primary| primary.keyspace.databases.values());
        let progress_bar = create_progress_bar(progress_template, databases.sum());
        let pass = Pass::new(rate, primaries.len(), progress_bar, &self.interrupt);
        let run_thread = |primary: &mut Primary| {
            let result = process_primary(primary, &pass);
            if let Err(error) = result.and(primary.writer.get_node().map(drop))
                && !self.interrupt.is_interrupted()
            {
                primary.writer.gaps.insert(format!("{error:#}"));
            }
            Ok(())
        };
        _ = run_in_parallel(&mut primaries, run_thread);
        self.verify_layouts(&mut primaries, gaps);
        for Primary { address, writer, .. } in &primaries {
            gaps.extend(writer.gaps.iter().map(|gap| format!("{address}: {gap}")));
        }
        primaries.iter().map(|primary| primary.writer.changed_count).sum()
    }

    /// A key that moves during a pass can leave one primary before its scan, and reach another
    /// after its scan.
    fn verify_layouts(&self, primaries: &mut [Primary], gaps: &mut Gaps) {
        if self.interrupt.is_interrupted() {
            gaps.insert("interrupted".into());
            return;
        }
        let mut members = self.discover_primaries().unwrap_or_default();
        // A node that joined during the pass has keys only if another's layout has changed.
        for primary in primaries {
            let member = members.iter_mut().find(|member| member.address == primary.address);
            let layout = member.and_then(|member| member.run_operation(Layout::query));
            if layout.is_none_or(|layout| layout != primary.layout || layout.is_moving_slots()) {
                gaps.insert(format!("{}: {LAYOUT_CHANGED_MESSAGE}", primary.address));
            }
        }
    }
}
