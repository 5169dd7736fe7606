//! Random commands, denials, evictions, transactions, stalls, pauses, clock steps, policy changes,
//! failovers, restarts and undos, with the guarantees checked after each.

use std::collections::HashMap;

use fastrand::Rng;
use safestr_core::engine::Engine;
use safestr_core::keyspace::Keyspace;
use safestr_core::keyspace::event::{EventSupport, ServerEvent};
use safestr_core::policy::rule::{Mode, Settings};
use safestr_core::types::{Db, KeyType, Millis};

use crate::memory::{Command, Server};

const KEYS: &[&str] = &["k:1", "k:2", "k:3", "k:free", "a:1", "u:1"];
const COMMANDS: &[&str] = &[
    "SET _ v",
    "SET _ v KEEPTTL",
    "SET _ v PX 150",
    "SET _ v PX 9000000",
    "INCR _",
    "INCR _",
    "INCRBYFLOAT _ 1",
    "SADD _ x",
    "SADD _ existing",
    "PEXPIRE _ 150",
    "PEXPIRE _ 30000 NX",
    "PEXPIRE _ 9000000",
    "PERSIST _",
    "DEL _",
    "RENAME _ _",
];
const POLICIES: &[&str] = &[
    "",
    "k:* audit max 1h grace 100ms",
    "k:* repair ttl 1m max 1h grace 300ms; k:free exempt; a:* audit type any grace 50ms",
    "k:* repair ttl 1m grace 100ms type any db 1; k:1 repair ttl 2m max 1h grace 0",
    "k:* repair ttl 1m max 1h grace 200ms sweep; k:free exempt",
    "k:* reject ttl 1m max 1h grace 100ms; k:free exempt; a:* reject ttl 1m db 1",
    "k:* repair ttl 3s type any grace 100ms renew; k:1 repair ttl 2s max 2s type any renew",
];
/// What the timer's tick may add to a grace, or a stall subtract from it.
const TOLERANCE_MS: Millis = 25;
const TRANSACTION_CLIENT: u64 = 1;

/// The model's state for a key that has been written.
#[derive(Clone, Copy, Default)]
struct KeyModel {
    /// It was written while some rule covered it, so a rule may repair it.
    may_be_repaired: bool,
    /// When it began to violate a rule, by `max_grace_time`.
    violation_start_time: Millis,
    /// When a repair became pending, by `min_grace_time`.
    repair_pending_time: Option<Millis>,
    /// The Unix time of its last write under the `renew` rule in force.
    last_write: Option<Millis>,
    /// The engine gave it its first TTL, and no client has set one since.
    has_engine_ttl: bool,
}

/// How often each invariant was exercised.
#[derive(Debug, Default)]
struct CheckCounts {
    repairs: usize,
    refusals: usize,
    renewals: usize,
    repairs_after_failover: usize,
    repairs_after_restart: usize,
    restored_keys: usize,
}

struct Model<'a> {
    server: Server,
    replica: Server,
    policy: &'static str,
    keys: HashMap<(Db, Vec<u8>), KeyModel>,
    /// Time without stalls and pauses, and the same plus the maximum that those may add.
    min_grace_time: Millis,
    max_grace_time: Millis,
    transaction: Option<Vec<(Db, Command, bool)>>,
    selected_dbs: HashMap<u64, Db>,
    counts: &'a mut CheckCounts,
}

impl Model<'_> {
    fn find_rule(&self, db: Db, name: &[u8]) -> Option<Settings> {
        self.server.engine.policy().find_non_exempt_rule(db, name).map(|rule| rule.settings)
    }

    fn violates_rule(&self, db: Db, name: &[u8]) -> bool {
        self.find_rule(db, name).zip(self.server.keys.get_value(db, name)).is_some_and(
            |(rule, key)| {
                let is_violation = key
                    .deadline
                    .is_none_or(|time| rule.exceeds_max(time - self.server.keys.unix_time));
                rule.mode.is_enforcing() && rule.types.contains(key.key_type) && is_violation
            },
        )
    }

    /// Whether `reject` must refuse this command outside a transaction.
    fn must_refuse(&self, db: Db, command: &Command) -> bool {
        let name = command.get_argument(1).as_bytes();
        let string =
            self.server.keys.get_value(db, name).filter(|key| key.key_type == KeyType::String);
        self.find_rule(db, name).is_some_and(|rule| {
            let is_over_max =
                |index| command.get_argument(index).parse().is_ok_and(|ttl| rule.exceeds_max(ttl));
            rule.mode == Mode::Reject
                && match command.get_argument(0) {
                    "SET" => command.get_argument(3).is_empty() || is_over_max(4),
                    "PEXPIRE" => string.is_some() && is_over_max(2),
                    "PERSIST" => string.is_some_and(|key| key.deadline.is_some()),
                    _ => false,
                }
        })
    }

    fn execute_command(&mut self, db: Db, command: &Command) {
        let command_name = command.get_argument(0);
        let name = command.get_argument(if command_name == "RENAME" { 2 } else { 1 }).as_bytes();
        let previous_value = self.server.keys.get_value(db, name);
        let has_written_key = self.server.execute_command(db, command);
        let (rule, is_violating) = (self.find_rule(db, name), self.violates_rule(db, name));
        let is_renewing = rule.is_some_and(|rule| rule.is_renewing());
        let (support, is_in_exec) = (self.server.support, self.server.keys.state.is_in_exec);
        let is_types_only = support == EventSupport::TypesOnly;
        let is_in_place =
            ["INCR", "INCRBYFLOAT", "SADD"].contains(&command_name) && previous_value.is_some();
        let key = self.keys.entry((db, name.into())).or_default();
        // The filter sees a queued command before it runs, so without an event it renews at that time.
        if !is_in_exec || (has_written_key && !is_types_only) {
            key.last_write =
                (is_renewing && previous_value.is_some()).then_some(self.server.keys.unix_time);
        } else if has_written_key {
            key.last_write = None;
        }
        if !has_written_key {
            return;
        }
        let is_counted = is_types_only && !is_in_exec && command_name != "INCRBYFLOAT";
        let is_known_update = is_in_place && (support == EventSupport::Full || is_counted);
        key.may_be_repaired |= rule.is_some() && (!is_known_update || is_renewing);
        // Comparing a key before and after a transaction covers all of its commands at once.
        key.may_be_repaired |= is_types_only && !is_in_place;
        key.has_engine_ttl &=
            previous_value.is_some() && (is_in_place || command.get_argument(3) == "KEEPTTL");
        // That comparison misses a `PERSIST` if the key had no TTL before the transaction either.
        let is_event_hidden = is_types_only && is_in_exec && command_name == "PERSIST";
        if previous_value.is_none() || (command_name == "PERSIST" && !is_event_hidden) {
            key.violation_start_time = self.max_grace_time;
        }
        if !is_in_place && (!is_event_hidden || key.repair_pending_time.is_some()) {
            key.repair_pending_time = is_violating.then_some(self.min_grace_time);
        }
    }

    fn send_command(&mut self, rng: &mut Rng, client: u64, db: Db, line: &str) {
        if self.selected_dbs.insert(client, db) != Some(db) {
            self.server.filter_command(client, &format!("SELECT {db}"));
        }
        let command = self.server.filter_command(client, line);
        if rng.u8(..10) == 0 {
            let key = self.server.keys.create_name(rng.choice(KEYS).unwrap().as_bytes());
            self.server.evict_key(db, &key, "evicted");
        }
        if let Some(queued_commands) =
            self.transaction.as_mut().filter(|_| client == TRANSACTION_CLIENT)
        {
            return queued_commands.push((db, command, self.server.is_routed));
        }
        let must_refuse = self.must_refuse(db, &command);
        assert_eq!(self.server.is_refused(client, db, &command), must_refuse, "{line} in {db}");
        if must_refuse {
            self.counts.refusals += 1;
        } else {
            self.execute_command(db, &command);
        }
    }

    fn run_random_action(&mut self, rng: &mut Rng) {
        let db = rng.i32(0..2);
        let client = if self.transaction.is_some() { rng.u64(1..4) } else { 2 };
        let arguments = rng.choice(COMMANDS).unwrap().split(' ');
        let arguments = arguments
            .map(|argument| if argument == "_" { rng.choice(KEYS).unwrap() } else { argument });
        let line = arguments.collect::<Vec<_>>().join(" ");
        let is_paused = self.server.keys.is_paused;
        match rng.u8(..100) {
            0..55 if !is_paused => self.send_command(rng, client, db, &line),
            // The ACL denies the command.
            55..65 if client != TRANSACTION_CLIENT => _ = self.server.filter_command(client, &line),
            65..71 if !is_paused => self.begin_or_end_transaction(rng.u8(..4) > 0),
            71..73 => {
                self.server.simulate_stall(rng.i64(100..2_000));
                self.max_grace_time += TOLERANCE_MS;
            }
            73 => {
                self.server.step_wall_clock(rng.i64(-3_000..3_000));
                for ((db, name), key) in &mut self.keys {
                    key.last_write = None;
                    // After a backward clock step, a deadline that was just capped can exceed `max`
                    // again.
                    key.may_be_repaired |= self
                        .server
                        .keys
                        .get_value(*db, name)
                        .is_some_and(|key| key.deadline.is_some());
                }
            }
            74 => {
                self.server.keys.is_paused = !is_paused;
                self.max_grace_time += TOLERANCE_MS;
                self.min_grace_time -= TOLERANCE_MS;
            }
            75 => self.load_policy(rng.choice(POLICIES).unwrap()),
            76 if !is_paused => self.swap_databases(),
            77 if self.transaction.is_none() => match rng.u8(..3) {
                0 => self.promote_replica(),
                1 => self.restart_server(),
                _ if !is_paused => self.undo_all_changes(),
                _ => {}
            },
            _ => self.advance_time(rng.i64(0..90)),
        }
        self.server.run_deferred_checks();
        self.replica.sync_from(&mut self.server);
    }

    fn advance_time(&mut self, millis: Millis) {
        for _ in 0..millis {
            self.server.advance_time(1);
            let elapsed_ms = Millis::from(!self.server.keys.is_paused);
            self.min_grace_time += elapsed_ms;
            self.max_grace_time += elapsed_ms;
            self.assert_writes_are_justified();
            self.replica.sync_from(&mut self.server);
        }
    }

    fn load_policy(&mut self, policy: &'static str) {
        self.policy = policy;
        self.server.load_policy(policy);
        for key in self.keys.values_mut() {
            (key.repair_pending_time, key.last_write) = (None, None);
        }
        self.advance_time(2);
    }

    fn begin_or_end_transaction(&mut self, should_commit: bool) {
        let Some(queued_commands) = self.transaction.take() else {
            self.server.filter_command(TRANSACTION_CLIENT, "MULTI");
            self.server.keys.clients_in_transaction.insert(TRANSACTION_CLIENT);
            return self.transaction = Some(Vec::new());
        };
        self.server
            .filter_command(TRANSACTION_CLIENT, if should_commit { "EXEC" } else { "DISCARD" });
        self.selected_dbs.remove(&TRANSACTION_CLIENT);
        self.server.keys.state.is_in_exec = true;
        self.server.keys.replicate_command(0, "MULTI".into());
        for (db, command, is_routed) in queued_commands.into_iter().filter(|_| should_commit) {
            self.server.is_routed = is_routed;
            assert!(!self.server.is_refused(TRANSACTION_CLIENT, db, &command), "refused in EXEC");
            self.execute_command(db, &command);
        }
        self.server.keys.replicate_command(0, "EXEC".into());
        self.server.keys.state.is_in_exec = false;
        self.server.keys.clients_in_transaction.clear();
    }

    fn swap_databases(&mut self) {
        self.server.swap_databases();
        let swap_key = |((db, name), key)| {
            let (repair_pending_time, last_write, has_engine_ttl) = Default::default();
            ((1 - db, name), KeyModel { repair_pending_time, last_write, has_engine_ttl, ..key })
        };
        self.keys = self.keys.drain().map(swap_key).collect();
    }

    /// After a failover or a restart, each pending key gets a full grace period again.
    fn restart_grace(&mut self) -> usize {
        self.selected_dbs.clear();
        self.server.keys.is_paused = false;
        for key in self.keys.values_mut() {
            key.violation_start_time = self.max_grace_time;
            key.repair_pending_time = key.repair_pending_time.map(|_| self.min_grace_time + 20);
            key.last_write = None;
        }
        self.keys.values().filter(|key| key.repair_pending_time.is_some()).count()
    }

    fn promote_replica(&mut self) {
        std::mem::swap(&mut self.server, &mut self.replica);
        let old_journal = std::mem::take(&mut self.replica.keys.journal);
        self.server.keys.journal.extend(old_journal);
        self.server.keys.state.is_replica = false;
        self.server.engine.handle_server_event(&mut self.server.keys, ServerEvent::Promoted);
        self.counts.repairs_after_failover += self.restart_grace();
        self.attach_new_replica();
    }

    fn restart_server(&mut self) {
        let hashes = self.server.engine.suspend_keys(&mut self.server.keys);
        self.server.engine = Engine::new(self.server.support);
        self.server.load_policy(self.policy);
        self.server.engine.resume_keys(&mut self.server.keys, hashes);
        self.counts.repairs_after_restart += self.restart_grace();
        self.attach_new_replica();
    }

    /// A full sync does not transfer keys in grace, so this waits until the primary has none.
    fn attach_new_replica(&mut self) {
        self.server.keys.replication_stream = Some(Vec::new());
        self.replica = Server::new(self.server.support);
        self.replica.keys.state.is_replica = true;
        self.replica.keys.dbs = self.server.keys.dbs.clone();
        self.replica.load_policy(self.policy);
        self.advance_time(1_200);
        self.assert_no_overdue_repairs();
    }

    fn undo_all_changes(&mut self) {
        self.load_policy("");
        let previous_dbs = self.server.keys.dbs.clone();
        self.server.run_undo("*");
        self.server.keys.writes.clear();
        for (db, (name, old)) in
            (0..2).flat_map(|db| previous_dbs[db as usize].iter().map(move |key| (db, key)))
        {
            let new = self.server.keys.get_value(db, name).unwrap().deadline;
            let is_shortened = new.is_some_and(|new| old.deadline.is_none_or(|old| new < old));
            assert!(!is_shortened, "undo shortened {}", name.escape_ascii());
            let key = self.keys.entry((db, name.clone())).or_default();
            if std::mem::take(&mut key.has_engine_ttl)
                && old.deadline > Some(self.server.keys.unix_time)
            {
                assert_eq!(new, None, "undo missed {}", name.escape_ascii());
                self.counts.restored_keys += 1;
            }
        }
    }

    fn assert_writes_are_justified(&mut self) {
        for (db, name, old, new) in std::mem::take(&mut self.server.keys.writes) {
            let text = name.escape_ascii().to_string();
            let rule = self.find_rule(db, &name).filter(|rule| rule.mode.is_enforcing());
            let get_ttl =
                |deadline: Option<Millis>| deadline.map(|time| time - self.server.keys.unix_time);
            // An extension is replicated even if its rule was removed.
            if old.deadline.is_some()
                && (new == old.deadline
                    || rule.is_some_and(|rule| rule.renew && new > old.deadline))
            {
                self.counts.renewals += 1;
                continue;
            }
            let rule = rule.unwrap_or_else(|| panic!("no enforcing rule covers {text}"));
            assert!(rule.types.contains(old.key_type), "{text} is of another type");
            assert!(
                get_ttl(old.deadline).is_none_or(|ttl| rule.exceeds_max(ttl)),
                "{text} had a valid TTL"
            );
            let min_ttl = rule.ttl.unwrap() - 1;
            assert!(
                get_ttl(new).is_some_and(|ttl| !rule.exceeds_max(ttl) && ttl >= min_ttl),
                "{text}"
            );
            let key = self.keys.entry((db, name)).or_default();
            key.repair_pending_time = None;
            key.has_engine_ttl |= old.deadline.is_none();
            if !rule.sweep {
                assert!(key.may_be_repaired, "{text} predates its rule");
                // Comparing a key before and after misses a TTL that was set and removed within two
                // ticks.
                let tolerance = if self.server.support == EventSupport::TypesOnly {
                    2 * TOLERANCE_MS
                } else {
                    0
                };
                let elapsed_ms = self.max_grace_time - key.violation_start_time + tolerance;
                assert!(
                    old.deadline.is_some() || elapsed_ms >= rule.grace,
                    "{text} had only {elapsed_ms} ms"
                );
                key.may_be_repaired = false;
                self.counts.repairs += 1;
            }
        }
    }

    fn assert_no_overdue_repairs(&self) {
        for ((db, name), key) in &self.keys {
            if let Some((start_time, rule)) = key.repair_pending_time.zip(self.find_rule(*db, name))
            {
                let is_repair_late =
                    self.min_grace_time - start_time > rule.grace + 5 * TOLERANCE_MS;
                let is_missed =
                    !self.server.keys.is_paused && is_repair_late && self.violates_rule(*db, name);
                assert!(!is_missed, "{} in database {db} was not repaired", name.escape_ascii());
            }
        }
    }

    /// A written key has 90% of `ttl` at once, and all of it once its renewal has been replicated.
    fn assert_written_keys_are_renewed(&self) {
        for ((db, name), key) in &self.keys {
            let deadline = self.server.keys.get_value(*db, name).and_then(|key| key.deadline);
            if let Some((last_write, deadline)) = key.last_write.zip(deadline)
                && deadline > self.server.keys.unix_time
            {
                let ttl = self.find_rule(*db, name).unwrap().ttl.unwrap();
                let expected =
                    if self.server.engine.count_pending_keys() == 0 { ttl } else { ttl - ttl / 10 };
                assert!(
                    deadline + 1 >= last_write + expected,
                    "{} was not renewed",
                    name.escape_ascii()
                );
            }
        }
    }

    /// Once the primary has nothing pending, the replica has its deadlines, or later ones under `renew`.
    fn assert_replica_has_converged(&self) {
        if self.server.engine.count_pending_keys() > 0 {
            return;
        }
        for (primary, replica) in self.server.keys.dbs.iter().zip(&self.replica.keys.dbs) {
            assert!(primary.keys().eq(replica.keys()));
            for ((name, expected), actual) in primary.iter().zip(replica.values()) {
                let is_equal = expected.deadline.is_some() == actual.deadline.is_some();
                // A key can leave its rule between an extension and its replication.
                let is_covered =
                    (0..2).all(|db| self.find_rule(db, name).is_some_and(|rule| rule.renew));
                let has_min_deadline =
                    !is_covered || actual.deadline >= expected.deadline.map(|time| time - 600);
                assert!(
                    is_equal && has_min_deadline,
                    "{}: {actual:?} for {expected:?}",
                    name.escape_ascii()
                );
            }
        }
    }
}

fn run_model(support: EventSupport) {
    let mut counts = CheckCounts::default();
    for seed in 0..100 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let (keys, min_grace_time, max_grace_time, transaction, selected_dbs) = Default::default();
        let mut model = Model {
            server: Server::new(support),
            replica: Server::new(support),
            policy: "",
            keys,
            min_grace_time,
            max_grace_time,
            transaction,
            selected_dbs,
            counts: &mut counts,
        };
        model.attach_new_replica();
        model.load_policy(POLICIES[2 + seed as usize % (POLICIES.len() - 2)]);
        for _ in 0..1_500 {
            model.run_random_action(&mut rng);
            model.assert_no_overdue_repairs();
            model.assert_written_keys_are_renewed();
            model.assert_replica_has_converged();
        }
    }
    assert!(counts.repairs > 500 && counts.restored_keys > 50, "{counts:?}");
    assert!(counts.refusals > 50 && counts.renewals > 50, "{counts:?}");
    assert!(counts.repairs_after_failover > 50 && counts.repairs_after_restart > 50, "{counts:?}");
}

#[test]
fn guarantees_hold_with_every_event() {
    run_model(EventSupport::Full);
}

#[test]
fn guarantees_hold_without_the_new_event() {
    run_model(EventSupport::NoNewKeys);
}

#[test]
fn guarantees_hold_without_generic_events() {
    run_model(EventSupport::TypesOnly);
}
