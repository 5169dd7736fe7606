//! An in-memory keyspace, and a simulated server that raises the events of a real one.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use safestr_core::engine::{Call, Engine, Step};
use safestr_core::expiry::planner::KeyView;
use safestr_core::expiry::undo_record::{JournalEntry, UndoRecord};
use safestr_core::keyspace::event::{EventSupport, KeyEvent, KeyEventType, ServerEvent};
use safestr_core::keyspace::{ClientInfo, Keyspace, MemoryStatus, Name, OpenKey, ServerState};
use safestr_core::policy::edit::Edit;
use safestr_core::policy::text;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::token::PackedToken;
use safestr_core::syntax::write::Write;
use safestr_core::types::{Db, KeyType, Millis};

#[derive(Clone)]
pub struct SharedString(Rc<[u8]>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    pub key_type: KeyType,
    pub deadline: Option<Millis>,
}

#[derive(Default)]
pub struct MemoryKeyspace {
    pub dbs: [BTreeMap<Vec<u8>, Value>; 2],
    pub unix_time: Millis,
    pub uptime: Millis,
    pub state: ServerState,
    pub is_paused: bool,
    pub memory: MemoryStatus,
    pub clients_in_transaction: HashSet<u64>,
    pub timer_uptime: Option<Millis>,
    pub journal: Vec<UndoRecord>,
    pub read_count: usize,
    reports_unlinks: bool,
    /// Each deadline that the engine has set, with the key as it was before.
    pub writes: Vec<(Db, Vec<u8>, Value, Option<Millis>)>,
    /// The commands for a replica, if there is one.
    pub replication_stream: Option<Vec<(Db, String)>>,
    has_deferred_checks: bool,
}

pub struct Server {
    pub keys: MemoryKeyspace,
    pub engine: Engine<MemoryKeyspace>,
    pub support: EventSupport,
    /// The filter has routed the last command to the module, which may refuse it.
    pub is_routed: bool,
}

/// A command that has passed the filter.
pub struct Command(Vec<SharedString>);

impl AsRef<[u8]> for SharedString {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Name for SharedString {
    type Retained = Self;

    fn retain(&self) -> Self {
        self.clone()
    }

    fn get_address(&self) -> usize {
        self.0.as_ptr().addr()
    }
}

impl OpenKey for Value {
    fn get_type(&self) -> KeyType {
        self.key_type
    }

    fn get_deadline(&self) -> Option<Millis> {
        self.deadline
    }
}

impl MemoryKeyspace {
    pub fn get_value(&self, db: Db, name: &[u8]) -> Option<Value> {
        self.dbs[db as usize].get(name).copied()
    }

    pub fn replicate_command(&mut self, db: Db, line: String) {
        self.replication_stream
            .iter_mut()
            .for_each(|replication_stream| replication_stream.push((db, line.clone())));
    }
}

impl Keyspace for MemoryKeyspace {
    type Name = SharedString;
    type Key = Value;
    type Cursor = Vec<u8>;

    fn get_time(&self) -> Millis {
        self.unix_time
    }

    fn get_uptime(&self) -> Millis {
        self.uptime
    }

    fn get_server_state(&self) -> ServerState {
        self.state
    }

    fn is_paused(&self) -> bool {
        self.is_paused
    }

    fn get_memory_status(&mut self) -> MemoryStatus {
        self.memory
    }

    fn is_importing(&self, _: &SharedString) -> bool {
        false
    }

    fn create_name(&self, bytes: &[u8]) -> SharedString {
        SharedString(bytes.into())
    }

    fn get_key<'a>(&mut self, db: Db, name: &'a SharedString) -> Option<KeyView<'a>> {
        self.read_count += 1;
        self.get_value(db, &name.0).map(|value| value.to_view(db, &name.0))
    }

    fn has_field_ttl(&mut self, _: Db, _: &SharedString) -> bool {
        false
    }

    fn count_keys(&mut self, db: Db) -> Option<u64> {
        self.dbs.get(db as usize).map(|keys| keys.len() as u64)
    }

    fn scan_keys(
        &mut self,
        db: Db,
        cursor: &mut Vec<u8>,
        mut visitor: impl FnMut(&SharedString, &Value),
    ) -> bool {
        let mut keys = self.dbs[db as usize].range(cursor.clone()..);
        for (name, &value) in keys.by_ref().take(3) {
            visitor(&self.create_name(name), &value);
        }
        keys.next().map(|(next_name, _)| cursor.clone_from(next_name)).is_some()
    }

    fn set_deadline(&mut self, db: Db, key: &SharedString, deadline: Option<Millis>) {
        assert!(!self.is_paused && !self.state.is_replica, "this write would crash or diverge");
        self.writes.push((db, key.0.to_vec(), self.get_value(db, &key.0).unwrap(), deadline));
        self.dbs[db as usize].get_mut(&*key.0).unwrap().deadline = deadline;
        let name = str::from_utf8(&key.0).unwrap();
        let line =
            deadline.map_or(format!("PERSIST {name}"), |time| format!("PEXPIREAT {name} {time}"));
        self.replicate_command(db, line);
    }

    fn set_local_deadline(&mut self, db: Db, key: &SharedString, deadline: Option<Millis>) {
        let deadline = deadline.unwrap();
        let old = self.dbs[db as usize].get_mut(&*key.0).unwrap().deadline.replace(deadline);
        assert!(old.unwrap() <= deadline);
    }

    fn append_to_journal(&mut self, entry: JournalEntry) {
        self.journal.push(entry.record);
    }

    fn is_journal_behind(&self) -> bool {
        false
    }

    fn get_client(&mut self, id: u64) -> Option<ClientInfo> {
        Some(ClientInfo { address: format!("10.0.0.{id}:1"), user: b"default".into(), name: None })
    }

    fn get_listed_name(&mut self, _: u64) -> Option<Vec<u8>> {
        None
    }

    fn has_pending_command(&mut self, id: u64) -> bool {
        self.clients_in_transaction.contains(&id)
    }

    fn schedule_timer(&mut self, uptime: Millis) {
        self.timer_uptime =
            Some(self.timer_uptime.map_or(uptime, |scheduled_uptime| scheduled_uptime.min(uptime)));
    }

    fn set_unlink_events(&mut self, is_enabled: bool) {
        self.reports_unlinks = is_enabled;
    }

    fn is_only_module(&self) -> bool {
        true
    }

    fn schedule_deferred_checks(&mut self) {
        self.has_deferred_checks = true;
    }

    fn has_replicas(&self) -> bool {
        self.replication_stream.is_some()
    }

    fn announce_key_in_grace(&mut self, db: Db, name: &[u8]) {
        if !self.is_paused {
            self.replicate_command(db, format!("ANNOUNCE {}", str::from_utf8(name).unwrap()));
        }
    }

    fn log_notice(&self, _: &str) {}
}

impl Command {
    pub fn get_argument(&self, index: usize) -> &str {
        self.0.get(index).map_or("", |argument| str::from_utf8(&argument.0).unwrap())
    }
}

impl Server {
    pub fn new(support: EventSupport) -> Self {
        let keys = MemoryKeyspace { unix_time: 1_800_000_000_000, ..MemoryKeyspace::default() };
        Self { keys, engine: Engine::new(support), support, is_routed: false }
    }

    pub fn load_policy(&mut self, rules: &str) {
        self.keys.replicate_command(0, format!("LOAD {rules}"));
        let rules = text::parse_policy(rules.as_bytes()).unwrap();
        self.engine.edit_policy(&mut self.keys, Edit::Load(rules));
    }

    pub fn filter_command(&mut self, client: u64, line: &str) -> Command {
        let command = Command(
            line.split(' ').map(|argument| self.keys.create_name(argument.as_bytes())).collect(),
        );
        self.is_routed = !self.check_command(client, None, &command);
        command
    }

    /// Whether the last filtered command is refused when it runs in `db`.
    pub fn is_refused(&mut self, client: u64, db: Db, command: &Command) -> bool {
        std::mem::take(&mut self.is_routed) && !self.check_command(client, Some(db), command)
    }

    /// Returns whether the engine accepts the command.
    pub fn check_command(&mut self, client: u64, db: Option<Db>, command: &Command) -> bool {
        let args: &[&SharedString] = &command.0.iter().collect::<Vec<_>>();
        let name = PackedToken::new(&command.0[0].0);
        let builtin = Builtin::from_token(name);
        let write = builtin
            .and_then(|builtin| Write::parse::<i64, _>(builtin, args, || self.keys.unix_time));
        let call = Call { name, builtin, args, write: write.as_ref(), client: Some(client), db };
        !self.engine.needs_commands() || self.engine.check_command(&mut self.keys, &call).is_ok()
    }

    /// Runs `SET key v [PX n | PXAT t | KEEPTTL]`, `INCR`, `INCRBYFLOAT`, `SADD`, `PEXPIRE key n [NX]`,
    /// `PEXPIREAT`, `PERSIST`, `DEL` or `RENAME`, and replicates it as a server would. Every set has
    /// the member `existing`. Returns whether the command wrote.
    pub fn execute_command(&mut self, db: Db, command: &Command) -> bool {
        let (key, name, unix_time) = (&command.0[1], command.get_argument(1), self.keys.unix_time);
        let old = self.keys.get_value(db, &key.0);
        let parse_time = |index| command.get_argument(index).parse::<Millis>().unwrap();
        let mut replicated_line = (0..command.0.len())
            .map(|index| command.get_argument(index))
            .collect::<Vec<_>>()
            .join(" ");
        match (command.get_argument(0), old) {
            ("SET", _) => {
                let new_deadline = match command.get_argument(3) {
                    "PX" => Some(unix_time + parse_time(4)),
                    "PXAT" => Some(parse_time(4)),
                    _ => None,
                };
                let kept_deadline = old
                    .and_then(|old| old.deadline)
                    .filter(|_| command.get_argument(3) == "KEEPTTL");
                self.store_value(
                    db,
                    key,
                    Value { key_type: KeyType::String, deadline: new_deadline.or(kept_deadline) },
                );
                self.raise_event(db, key, "set");
                if let Some(deadline) = new_deadline {
                    self.raise_event(db, key, "expire");
                    replicated_line = format!("SET {name} v PXAT {deadline}");
                }
            }
            ("SADD", Some(_)) if command.get_argument(2) == "existing" => return false,
            (command_name @ ("INCR" | "INCRBYFLOAT" | "SADD"), _) => {
                let (key_type, event) = match command_name {
                    "INCR" => (KeyType::String, "incrby"),
                    "SADD" => (KeyType::Set, "sadd"),
                    _ => (KeyType::String, "incrbyfloat"),
                };
                match old {
                    None => self.store_value(db, key, Value { key_type, deadline: None }),
                    Some(old) if old.key_type != key_type => return false,
                    Some(_) => {}
                }
                self.raise_event(db, key, event);
                if command_name == "INCRBYFLOAT" {
                    replicated_line = format!("SET {name} v KEEPTTL");
                }
            }
            (command_name @ ("PEXPIRE" | "PEXPIREAT"), Some(old))
                if command.get_argument(3) != "NX" || old.deadline.is_none() =>
            {
                let deadline =
                    parse_time(2) + if command_name == "PEXPIRE" { unix_time } else { 0 };
                self.keys.dbs[db as usize]
                    .insert(key.0.to_vec(), Value { deadline: Some(deadline), ..old });
                self.raise_event(db, key, "expire");
                replicated_line = format!("PEXPIREAT {name} {deadline}");
            }
            ("PERSIST", Some(old)) if old.deadline.is_some() => {
                self.keys.dbs[db as usize].insert(key.0.to_vec(), Value { deadline: None, ..old });
                self.raise_event(db, key, "persist");
            }
            ("DEL", Some(_)) => self.remove_key(db, key, "del"),
            ("RENAME", Some(old)) if command.get_argument(1) != command.get_argument(2) => {
                let target = &command.0[2];
                self.remove_key(db, target, "");
                self.store_value(db, target, old);
                self.remove_key(db, key, "rename_from");
                self.raise_event(db, target, "rename_to");
            }
            _ => return false,
        }
        self.keys.replicate_command(db, replicated_line);
        true
    }

    /// Applies the commands that `primary` has replicated since the last call.
    pub fn sync_from(&mut self, primary: &mut Self) {
        const PRIMARY_CLIENT: u64 = 9;
        (self.keys.unix_time, self.keys.uptime) = (primary.keys.unix_time, primary.keys.uptime);
        let mut transaction: Option<Vec<(Db, Command)>> = None;
        for (db, line) in primary.keys.replication_stream.replace(Vec::new()).unwrap() {
            match line.split_once(' ').unwrap_or((&line, "")) {
                ("LOAD", rules) => self.load_policy(rules),
                ("ANNOUNCE", name) => {
                    self.engine.add_key_in_grace(&mut self.keys, db, name.as_bytes())
                }
                ("SWAPDB", _) => self.swap_databases(),
                (command_name, _) => {
                    self.filter_command(PRIMARY_CLIENT, &format!("SELECT {db}"));
                    let command = self.filter_command(PRIMARY_CLIENT, &line);
                    match (command_name, &mut transaction) {
                        ("MULTI", _) => transaction = Some(Vec::new()),
                        ("EXEC", _) => {
                            self.keys.state.is_in_exec = true;
                            for (db, command) in transaction.take().unwrap() {
                                self.execute_command(db, &command);
                            }
                            self.keys.state.is_in_exec = false;
                        }
                        (_, Some(queued_commands)) => queued_commands.push((db, command)),
                        _ => _ = self.execute_command(db, &command),
                    }
                }
            }
        }
        self.run_timers();
    }

    pub fn swap_databases(&mut self) {
        self.keys.dbs.swap(0, 1);
        self.keys.replicate_command(0, "SWAPDB".into());
        self.engine.handle_server_event(&mut self.keys, ServerEvent::Swapped(0, 1));
    }

    /// What the server does at the end of an event loop iteration.
    pub fn run_deferred_checks(&mut self) {
        if std::mem::take(&mut self.keys.has_deferred_checks) {
            self.engine.run_deferred_checks(&mut self.keys);
        }
    }

    fn run_timers(&mut self) {
        self.run_deferred_checks();
        if self.keys.timer_uptime.take_if(|time| *time <= self.keys.uptime).is_some() {
            self.run_slice();
        }
    }

    pub fn run_command(&mut self, line: &str) -> bool {
        let command = self.filter_command(1, line);
        self.execute_command(0, &command)
    }

    /// Advances time by `millis` on an idle server, which expires keys and fires its timer.
    pub fn advance_time(&mut self, millis: Millis) {
        self.run_deferred_checks();
        for _ in 0..millis {
            self.simulate_stall(1);
            self.run_timers();
        }
    }

    /// Advances time by `millis` within a slow command.
    pub fn simulate_stall(&mut self, millis: Millis) {
        self.keys.uptime += millis;
        self.step_wall_clock(millis);
    }

    pub fn step_wall_clock(&mut self, millis: Millis) {
        self.keys.unix_time += millis;
        for db in 0..2 {
            let is_expired =
                |value: &Value| value.deadline.is_some_and(|time| time < self.keys.unix_time);
            let keys = self.keys.dbs[db].iter().filter(|(_, value)| is_expired(value));
            for key in keys.map(|(name, _)| self.keys.create_name(name)).collect::<Vec<_>>() {
                self.evict_key(db as Db, &key, "");
            }
        }
    }

    pub fn run_slice(&mut self) {
        self.run_deferred_checks();
        let (engine, keys) = (&mut self.engine, &mut self.keys);
        engine.begin_slice(keys);
        while engine.process_excess_entry(keys) != Step::Idle
            || engine.process_due_entry(keys) != Step::Idle
        {}
        (0..4).for_each(|_| _ = engine.run_scan_step(keys));
        engine.end_slice(keys).inspect(|&time| keys.schedule_timer(time));
    }

    fn store_value(&mut self, db: Db, key: &SharedString, value: Value) {
        match self.keys.dbs[db as usize].insert(key.0.to_vec(), value) {
            None => self.raise_event(db, key, "new"),
            Some(_) => self.report_unlink(db, key, KeyEventType::Unlinked),
        }
    }

    /// Removes a key without a command.
    pub fn evict_key(&mut self, db: Db, key: &SharedString, event: &str) {
        self.remove_key(db, key, event);
        self.keys.replicate_command(db, format!("DEL {}", str::from_utf8(&key.0).unwrap()));
    }

    pub fn remove_key(&mut self, db: Db, key: &SharedString, event: &str) {
        if self.keys.dbs[db as usize].remove(&*key.0).is_some() {
            self.report_unlink(db, key, KeyEventType::Removed);
            if !event.is_empty() {
                self.raise_event(db, key, event);
            }
        }
    }

    fn report_unlink(&mut self, db: Db, key: &SharedString, event_type: KeyEventType) {
        if self.keys.reports_unlinks {
            self.engine
                .handle_key_event(&mut self.keys, &KeyEvent { db, key, event_type, name: b"" });
        }
    }

    pub fn raise_event(&mut self, db: Db, key: &SharedString, name: &str) {
        let is_delivered = match self.support {
            EventSupport::Full => true,
            EventSupport::NoNewKeys => name != "new",
            EventSupport::TypesOnly => ["set", "incrby", "incrbyfloat", "sadd"].contains(&name),
        };
        if is_delivered {
            let (name, event_type) =
                (name.as_bytes(), KeyEventType::parse_name(name.as_bytes()).unwrap());
            self.engine.handle_key_event(&mut self.keys, &KeyEvent { db, key, event_type, name });
        }
    }
}
