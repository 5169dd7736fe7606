//! Links a keyspace event to its command and client.
//!
//! A command that the filter has seen may still be denied, fail or be discarded, so only an event
//! queues a key or counts a write. But an event names neither the command nor the client, and may
//! precede the command's TTL. So the tracker keeps what the filter has parsed. The engine is correct
//! without that, only slower and less exact in its counts, except for a key that `MIGRATE` delivers.

use std::borrow::Borrow;
use std::collections::VecDeque;
use std::rc::Rc;

use hashlink::LruCache;

use super::write_source::{FlagStatus, WriteSource, WriteSourceCache};
use crate::keyspace::{ClientId, Keyspace, Name, ServerState};
use crate::policy::rule::RuleId;
use crate::syntax::builtin::{Builtin, Role};
use crate::syntax::expiry::Expiry;
use crate::syntax::token::PackedToken;
use crate::syntax::write::Target;
use crate::types::KeyType;

/// A tracked command retains a string in the server's memory, so their number and size are limited.
const MAX_QUEUED_COMMANDS: usize = 32_768;
/// A queued command that raises no event is never removed by one. This many outlast a transaction.
const MAX_RETAINED_COMMANDS: usize = 1_024;
const MAX_QUEUED_NAME_LEN: usize = 256;
const MAX_FURTHER_KEYS: usize = 2_048;
const MAX_TRANSACTIONS: usize = 16_384;

/// What a command will do to its key, if it writes at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpectedEffect {
    Write(Expiry, Target),
    /// If the key is new, it has this type.
    Upsert(KeyType),
    /// `MIGRATE` delivers the key from another shard, which is not a write.
    Import,
    /// The key has been queued, so the event of its type adds nothing.
    AlreadyQueued,
}

struct TrackedCommand<N: Name> {
    key: N::Retained,
    effect: ExpectedEffect,
}

pub struct WriteTracker<N: Name> {
    /// The last command that the filter saw, and its client.
    command: PackedToken,
    client: ClientId,
    /// The client of the last script or `EXEC`, which the commands inside do not report.
    caller: ClientId,
    /// The rule that has flagged the running command.
    flagging_rule: Option<RuleId>,
    current_command: Option<TrackedCommand<N>>,
    /// The running command's further keys, in the order in which it writes them.
    further_keys: VecDeque<TrackedCommand<N>>,
    /// Commands that may run later than the filter saw them, by the address of their key.
    queued_commands: LruCache<usize, (TrackedCommand<N>, PackedToken, ClientId)>,
    has_closed_large_transaction: bool,
    /// The number of open transactions of each client. Clients without an id share one count.
    transactions: LruCache<ClientId, u32>,
    sources: WriteSourceCache,
}

impl<N: Name> TrackedCommand<N> {
    #[inline(always)]
    fn has_key(&self, key: &N) -> bool {
        self.key.borrow().get_address() == key.get_address()
    }
}

impl<N: Name> Default for WriteTracker<N> {
    fn default() -> Self {
        let (command, client, caller, flagging_rule, current_command, further_keys, sources) =
            Default::default();
        let (queued_commands, transactions) =
            (LruCache::new(MAX_QUEUED_COMMANDS), LruCache::new(MAX_TRANSACTIONS));
        Self {
            command,
            client,
            caller,
            flagging_rule,
            current_command,
            further_keys,
            queued_commands,
            has_closed_large_transaction: false,
            transactions,
            sources,
        }
    }
}

impl<N: Name> WriteTracker<N> {
    #[inline(always)]
    pub fn begin_command(
        &mut self,
        command: PackedToken,
        builtin: Option<Builtin>,
        client: ClientId,
    ) {
        if self.current_command.is_some() || !self.further_keys.is_empty() {
            self.end_previous_command();
        }
        (self.command, self.client, self.flagging_rule) = (command, client, None);
        match builtin.map(|builtin| (builtin, builtin.role())) {
            Some((Builtin::Multi, _)) => self.open_transaction(),
            Some((Builtin::Exec | Builtin::Discard, _)) => self.close_transaction(),
            Some((_, Role::Script)) => self.caller = client,
            Some((builtin, Role::Identity)) => {
                if builtin == Builtin::Reset {
                    self.close_transaction();
                }
                self.sources.invalidate_client(client);
            }
            _ => {}
        }
    }

    #[cold]
    #[inline(never)]
    fn end_previous_command(&mut self) {
        while let Some(tracked_command) =
            self.current_command.take().or_else(|| self.further_keys.pop_front())
        {
            let key = tracked_command.key.borrow();
            let is_queued = self.is_in_transaction(self.client)
                && tracked_command.effect != ExpectedEffect::AlreadyQueued
                && key.as_ref().len() <= MAX_QUEUED_NAME_LEN;
            if is_queued || tracked_command.effect == ExpectedEffect::Import {
                self.queued_commands
                    .insert(key.get_address(), (tracked_command, self.command, self.client));
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn open_transaction(&mut self) {
        let count = self.transactions.get(&self.client).filter(|_| self.client.is_none()).copied();
        self.transactions.insert(self.client, count.unwrap_or(0).saturating_add(1));
    }

    #[cold]
    #[inline(never)]
    fn close_transaction(&mut self) {
        self.caller = self.client;
        self.has_closed_large_transaction = self.queued_commands.len() > MAX_RETAINED_COMMANDS;
        if let Some(count @ 2..) = self.transactions.remove(&self.client) {
            self.transactions.insert(self.client, count - 1);
        }
    }

    /// Whether `release_queued_commands` has work, once the running command has finished.
    #[inline(always)]
    pub fn has_closed_large_transaction(&self) -> bool {
        self.has_closed_large_transaction
    }

    pub fn release_queued_commands(&mut self) {
        if std::mem::take(&mut self.has_closed_large_transaction) {
            while self.queued_commands.len() > MAX_RETAINED_COMMANDS {
                self.queued_commands.remove_lru();
            }
            // A new cache also frees the table and the spare nodes.
            let retained_commands =
                std::mem::replace(&mut self.queued_commands, LruCache::new(MAX_QUEUED_COMMANDS));
            self.queued_commands.extend(retained_commands);
        }
    }

    #[inline(always)]
    pub fn is_in_transaction(&self, client: ClientId) -> bool {
        !self.transactions.is_empty() && self.transactions.contains_key(&client)
    }

    /// Records what the command that has just begun will do to `key`.
    #[inline(always)]
    pub fn expect_effect(&mut self, key: &N, effect: ExpectedEffect) {
        self.current_command = Some(TrackedCommand { key: key.retain(), effect });
    }

    /// The same for the keys that it writes after that one.
    pub fn expect_further_effects<'a>(
        &mut self,
        keys: impl Iterator<Item = &'a N>,
        effect: ExpectedEffect,
    ) where
        N: 'a,
    {
        let track_key = |key: &N| TrackedCommand { key: key.retain(), effect };
        self.further_keys.extend(keys.take(MAX_FURTHER_KEYS).map(track_key));
    }

    /// The effect of the command that named its key with this string object. That command becomes
    /// the running one.
    #[inline(always)]
    pub fn find_expected_effect(&mut self, key: &N) -> Option<ExpectedEffect> {
        let is_current = self
            .current_command
            .as_ref()
            .is_some_and(|tracked_command| tracked_command.has_key(key));
        let has_other_commands =
            || !self.further_keys.is_empty() || !self.queued_commands.is_empty();
        let is_tracked = is_current || (has_other_commands() && self.select_command(key));
        self.current_command
            .as_ref()
            .filter(|_| is_tracked)
            .map(|tracked_command| tracked_command.effect)
    }

    /// Returns whether a tracked command has this key.
    #[cold]
    #[inline(never)]
    fn select_command(&mut self, key: &N) -> bool {
        if self.further_keys.front().is_some_and(|tracked_command| tracked_command.has_key(key)) {
            self.current_command = self.further_keys.pop_front();
            return true;
        }
        let Some((tracked_command, command, client)) =
            self.queued_commands.remove(&key.get_address())
        else {
            return false;
        };
        self.begin_command(command, None, client);
        self.current_command = Some(tracked_command);
        true
    }

    /// Replaces the effect that `find_expected_effect` has just returned.
    pub fn mark_queued(&mut self) {
        self.current_command
            .iter_mut()
            .for_each(|tracked_command| tracked_command.effect = ExpectedEffect::AlreadyQueued);
    }

    /// Stops tracking the key that `find_expected_effect` has just found.
    #[inline(always)]
    pub fn finish_key(&mut self) {
        self.current_command = None;
    }

    pub fn get_flag_status(&self, rule: RuleId) -> FlagStatus {
        if self.flagging_rule == Some(rule) { FlagStatus::Yes } else { FlagStatus::No }
    }

    pub fn mark_flagged(&mut self, rule: RuleId) {
        self.flagging_rule = Some(rule);
    }

    /// The running command and its client. Within `EXEC`, an untracked command is known only by
    /// `event_name`, unless that is empty.
    pub fn get_source(
        &mut self,
        keyspace: &mut impl Keyspace,
        state: ServerState,
        event_name: &[u8],
    ) -> Rc<WriteSource> {
        let uses_event_name = state.is_in_exec && !state.is_in_script && !event_name.is_empty();
        let command = if uses_event_name { PackedToken::new(event_name) } else { self.command };
        let caller = self.caller.filter(|_| state.is_in_exec || state.is_in_script);
        self.sources.get_source(keyspace, caller.or(self.client), command)
    }

    /// Clients may have changed their users while the filter was not installed.
    pub fn invalidate_clients(&mut self) {
        self.sources.invalidate_client(None);
    }
}
