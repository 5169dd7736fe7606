//! Records violations in the counters, `SAFE.LOG` and the server log.

use std::rc::Rc;

use hashlink::LruCache;

use super::write_source::{FlagStatus, WriteSource};
use crate::keyspace::Keyspace;
use crate::policy::counters::{Counter, Counters};
use crate::policy::rule::{Rule, RuleId, escape_bytes};
use crate::syntax::token::PackedToken;
use crate::types::{Db, Millis};

const MAX_GROUP_COUNT: usize = 128;
const MAX_SAMPLE_LEN: usize = 128;
/// The server log gets at most one line in this time.
const LINE_INTERVAL_MS: Millis = 10_000;

/// A command's arguments that violate a rule, or a key that still does at the end of its grace.
pub struct ViolationEvent<'a> {
    pub rule: &'a Rc<Rule>,
    pub db: Db,
    pub key: &'a [u8],
    pub source: Rc<WriteSource>,
    pub flag_status: FlagStatus,
}

/// All violations with the same rule, database, command, outcome, user and service.
pub struct ViolationGroup {
    pub rule: Rc<Rule>,
    pub db: Db,
    pub outcome: Counter,
    pub count: u64,
    /// These three fields describe the latest violation.
    pub source: Rc<WriteSource>,
    pub key: Vec<u8>,
    pub uptime: Millis,
}

/// The last part is the client's service hash.
type GroupKey = (RuleId, Db, Counter, PackedToken, Option<u64>);

pub struct ViolationLog {
    /// Over all rules, including removed ones.
    totals: Counters,
    groups: LruCache<GroupKey, ViolationGroup>,
    next_line_uptime: Millis,
    unlogged_count: u64,
}

impl Default for ViolationLog {
    fn default() -> Self {
        let groups = LruCache::new(MAX_GROUP_COUNT);
        Self { totals: Counters::default(), groups, next_line_uptime: 0, unlogged_count: 0 }
    }
}

impl ViolationLog {
    pub fn totals(&self) -> &Counters {
        &self.totals
    }

    /// Newest first.
    pub fn iter_groups(&self) -> impl Iterator<Item = &ViolationGroup> {
        self.groups.iter().rev().map(|(_, group)| group)
    }

    pub fn clear_groups(&mut self) {
        self.groups.clear();
    }

    pub(super) fn increment_counter(&self, rule: &Rule, counter: Counter) {
        rule.counters.increment(counter);
        self.totals.increment(counter);
    }

    /// A command such as `INCR` has no TTL arguments, so it is flagged only with its outcome.
    pub(super) fn record_violation(
        &mut self,
        keyspace: &mut impl Keyspace,
        event: ViolationEvent,
        outcome: Counter,
    ) {
        let ViolationEvent { rule, db, key, source, flag_status } = event;
        match (flag_status, outcome) {
            (FlagStatus::Yes, Counter::Flagged) => return,
            (FlagStatus::Yes, _) | (_, Counter::Flagged) => {}
            (FlagStatus::No, _) => self.increment_counter(rule, Counter::Flagged),
        }
        self.increment_counter(rule, outcome);
        let uptime = keyspace.get_coarse_uptime();
        if uptime < self.next_line_uptime {
            self.unlogged_count += 1;
        } else {
            self.next_line_uptime = uptime + LINE_INTERVAL_MS;
            let unlogged_count = std::mem::take(&mut self.unlogged_count);
            keyspace.log_notice(&format_line(rule, outcome, &source, unlogged_count));
        }

        let service_hash = source.client.as_ref().map(|client| client.get_service_hash(keyspace));
        let group_key = (rule.id(), db, outcome, source.command, service_hash);
        let sample = &key[..key.len().min(MAX_SAMPLE_LEN)];
        if let Some(group) = self.groups.get_mut(&group_key) {
            (group.count, group.source, group.uptime) = (group.count + 1, source, uptime);
            return sample.clone_into(&mut group.key);
        }
        let (rule, key) = (rule.clone(), sample.into());
        self.groups
            .insert(group_key, ViolationGroup { rule, db, outcome, count: 1, source, key, uptime });
    }
}

/// Key names can contain secrets, such as session tokens, so the line has none.
#[cold]
fn format_line(rule: &Rule, outcome: Counter, source: &WriteSource, unlogged_count: u64) -> String {
    let command = escape_bytes(&source.command.to_vec());
    let mut line = format!("rule '{}': {} '{command}'", rule.format_pattern(), outcome.name());
    if let Some(client) = &source.client {
        line += &format!(" from {}", client.info.address);
    }
    if unlogged_count > 0 {
        line += &format!(", and {unlogged_count} more violations since the last line");
    }
    line + "; see SAFE.LOG"
}
