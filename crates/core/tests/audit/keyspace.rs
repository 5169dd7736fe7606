//! A generated keyspace. Each key records its family: the template that generated its name.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use safestr_core::audit::{
    Audit, Options, ProbeResult, Report, ScannedKey, ServerInfo, Shape, Step,
};
use safestr_core::policy::duration::parse_duration;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::escape_bytes;
use safestr_core::policy::{Policy, text};
use safestr_core::types::{Db, KeyType};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::names::generate_name;

pub use safestr_core::policy::duration::{DAY, MINUTE};

/// 2026-01-01T00:00:00Z
const AUDIT_TIME: i64 = 1_767_225_600_000;

/// See advice.rs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Label {
    Permanent,
    Keep,
    Leak,
    IdleLeak,
    MissedLeak,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleTimes {
    /// As under an LFU policy.
    Unavailable,
    /// As after an import.
    UnderOneMinute,
    /// Uniformly distributed, up to a key's `max_idle`.
    UpTo60Days,
}

#[derive(Clone, Debug)]
pub struct TestKey {
    pub family: Rc<[u8]>,
    key_type: KeyType,
    pub ttl: Option<i64>,
    pub label: Label,
    max_idle_seconds: i64,
    bytes: u64,
    has_field_ttl: bool,
}

impl Default for TestKey {
    fn default() -> Self {
        Self {
            family: [].into(),
            key_type: KeyType::String,
            ttl: None,
            label: Label::Permanent,
            max_idle_seconds: 60 * DAY,
            bytes: 100,
            has_field_ttl: false,
        }
    }
}

type KeyId = (Db, Vec<u8>);

pub struct Keyspace {
    pub keys: BTreeMap<KeyId, TestKey>,
    pub idle_times: IdleTimes,
    /// The `with_` methods set these for the next call of `add_keys`.
    next_db: Db,
    next_key: TestKey,
    rng: fastrand::Rng,
}

impl Keyspace {
    pub fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        let (idle_times, next_key) = (IdleTimes::UnderOneMinute, TestKey::default());
        Self { keys: BTreeMap::new(), idle_times, next_db: 0, next_key, rng }
    }

    /// Each line is `count type name [ttl=D] [db=N] [bytes=N] [idle=D] [label=L]`.
    pub fn from_definition(definition: &str) -> Self {
        let mut keyspace = Self::new(1);
        for line in definition.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let fields: Vec<_> = line.split(' ').collect();
            let [count, type_name, name, options @ ..] = &fields[..] else { panic!("{line}") };
            let key = &mut keyspace.next_key;
            key.key_type = KeyType::ALL
                .into_iter()
                .find(|key_type| key_type.name() == *type_name)
                .expect(line);
            for option in options {
                match option.split_once('=').expect(line) {
                    ("ttl", value) => key.ttl = Some(parse_duration(value.as_bytes()).expect(line)),
                    ("idle", value) => {
                        key.max_idle_seconds = parse_duration(value.as_bytes()).expect(line)
                    }
                    ("db", value) => keyspace.next_db = value.parse().expect(line),
                    ("bytes", value) => key.bytes = value.parse().expect(line),
                    ("label", "keep") => key.label = Label::Keep,
                    ("label", "leak") => key.label = Label::Leak,
                    ("label", "idle-leak") => key.label = Label::IdleLeak,
                    ("label", "missed-leak") => key.label = Label::MissedLeak,
                    _ => panic!("unknown option in {line}"),
                }
            }
            // An exact glob decodes the `\xHH` escapes.
            let family = Glob::new(name.as_bytes());
            keyspace.add_keys(count.parse().expect(line), family.as_exact_key().expect(line));
        }
        keyspace
    }

    pub fn with_type(&mut self, key_type: KeyType) -> &mut Self {
        self.next_key.key_type = key_type;
        self
    }

    pub fn with_db(&mut self, db: Db) -> &mut Self {
        self.next_db = db;
        self
    }

    pub fn with_ttl(&mut self, ttl: i64) -> &mut Self {
        self.next_key.ttl = Some(ttl);
        self
    }

    pub fn with_bytes(&mut self, bytes: u64) -> &mut Self {
        self.next_key.bytes = bytes;
        self
    }

    pub fn with_field_ttl(&mut self) -> &mut Self {
        self.next_key.has_field_ttl = true;
        self
    }

    /// Adds `count` keys to `family`, then resets the settings to persistent strings in database 0.
    pub fn add_keys(&mut self, count: usize, family: impl AsRef<[u8]>) -> &mut Self {
        let (db, family) = (std::mem::take(&mut self.next_db), family.as_ref());
        let key = TestKey { family: family.into(), ..std::mem::take(&mut self.next_key) };
        let first_index = self.count_keys(family);
        for index in first_index..first_index + count {
            let name = generate_name(family, index, &mut self.rng);
            self.keys.entry((db, name)).or_insert_with(|| key.clone());
        }
        self
    }

    pub fn count_keys(&self, family: &[u8]) -> usize {
        self.keys.values().filter(|key| *key.family == *family).count()
    }

    pub fn get_sample_key(&self, shape: &Shape) -> &TestKey {
        &self.keys[&(shape.db, shape.sample.clone())]
    }

    pub fn run_audit(&self) -> Report {
        self.run_audit_with_rules("")
    }

    pub fn run_audit_with_rules(&self, rules: &str) -> Report {
        self.run_passes(Options { policy: parse_policy(rules), ..create_options() }, 0).0
    }

    pub fn run_audit_with_match(&self, pattern: &str) -> Report {
        let match_pattern = Some(Glob::new(pattern.as_bytes()));
        self.run_passes(Options { match_pattern, ..create_options() }, 0).0
    }

    /// Returns the report and the number of sample, count and verify passes.
    pub fn run_passes(&self, options: Options, order_seed: u64) -> (Report, [usize; 3]) {
        let (mut audit, mut pass_counts) = (Audit::new(options), [0; 3]);
        loop {
            match audit.run_step() {
                Step::Continue => {}
                Step::Done(report) => return (*report, pass_counts),
                Step::Scan(pass) => {
                    pass_counts[pass as usize] += 1;
                    self.scan_keys(&mut audit, order_seed);
                }
            }
        }
    }

    pub fn scan_keys(&self, audit: &mut Audit, order_seed: u64) {
        let mut keys: Vec<_> = self.keys.iter().collect();
        fastrand::Rng::with_seed(order_seed).shuffle(&mut keys);
        for ((db, name), &TestKey { key_type, ttl, bytes, has_field_ttl, max_idle_seconds, .. }) in
            keys
        {
            let length = Some(if key_type == KeyType::String { bytes } else { bytes / 50 });
            let key = ScannedKey { name, db: *db, key_type, ttl, length, bytes: None };
            if let Some(probe) = audit.visit_key(&key) {
                let idle_seconds = match self.idle_times {
                    IdleTimes::Unavailable => None,
                    IdleTimes::UnderOneMinute => Some(name.len() as u64 % 60),
                    IdleTimes::UpTo60Days => {
                        Some(xxh3_64_with_seed(name, u64::MAX) % (max_idle_seconds as u64 / 1_000))
                    }
                };
                let result = ProbeResult {
                    bytes: probe.needs_bytes.then_some(bytes),
                    idle_seconds: idle_seconds.filter(|_| probe.needs_idle_time),
                    has_field_ttl: probe.needs_field_ttl && has_field_ttl,
                    has_unread_field_ttls: false,
                };
                audit.complete_probe(probe, result);
            }
        }
    }

    /// Returns the keys that the rule of `shape` covers.
    pub fn find_covered_keys(&self, shape: &Shape) -> Vec<(&KeyId, &TestKey)> {
        let policy = parse_policy(shape.rule.as_deref().unwrap_or_default());
        let is_covered = |((db, name), key): &(&KeyId, &TestKey)| {
            policy
                .find_rule(*db, name)
                .is_some_and(|rule| rule.settings.types.contains(key.key_type))
        };
        self.keys.iter().filter(is_covered).collect()
    }

    /// Fails if a rule covers a key whose family, type or database differs from its shape's sample.
    pub fn check_rule_isolation(&self, report: &Report) -> Result<(), String> {
        for shape in report.unruled_shapes.iter().chain(&report.expiring_shapes) {
            let sample = self.get_sample_key(shape);
            for ((db, name), key) in self.find_covered_keys(shape) {
                if (*db, &key.family, key.key_type) != (shape.db, &sample.family, sample.key_type) {
                    let text = report.to_lines().join("\n");
                    return Err(format!("{:?} covers {}\n{text}", shape.rule, escape_bytes(name)));
                }
            }
        }
        Ok(())
    }

    #[track_caller]
    pub fn assert_rule_isolation(&self, report: &Report) {
        self.check_rule_isolation(report).unwrap_or_else(|error| panic!("{error}"));
    }

    /// Returns the rules, at most three, that cover 95% of the persistent keys of `family` in
    /// database 0. Fails if there are none, or if `check_rule_isolation` fails.
    pub fn find_leak_rules(&self, family: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
        let (report, family) = (self.run_audit(), family.as_ref());
        self.check_rule_isolation(&report)?;
        let is_leaked =
            |db: Db, key: &TestKey| db == 0 && *key.family == *family && key.ttl.is_none();
        let is_leak = |shape: &&Shape| is_leaked(shape.db, self.get_sample_key(shape));
        let shapes: Vec<_> = report.unruled_shapes.iter().filter(is_leak).take(3).collect();
        let covered_keys: BTreeSet<_> =
            (shapes.iter().flat_map(|shape| self.find_covered_keys(shape)))
                .filter_map(|(key_id, key)| is_leaked(key_id.0, key).then_some(key_id))
                .collect();
        let leaked_count = self.keys.iter().filter(|((db, _), key)| is_leaked(*db, key)).count();
        if leaked_count == 0 || covered_keys.len() * 100 < leaked_count * 95 {
            let (family, text) = (escape_bytes(family), report.to_lines().join("\n"));
            return Err(format!(
                "{family}: covered {} of {leaked_count} keys\n{text}",
                covered_keys.len()
            ));
        }
        Ok(shapes.iter().filter_map(|shape| shape.rule.clone()).collect())
    }

    #[track_caller]
    pub fn expect_leak_rules(&self, family: impl AsRef<[u8]>) -> Vec<String> {
        self.find_leak_rules(family).unwrap_or_else(|error| panic!("{error}"))
    }
}

/// The options of an audit by the module, on a server without eviction.
pub fn create_options() -> Options {
    Options {
        time: AUDIT_TIME,
        server: create_server_info("noeviction"),
        has_module: true,
        ..Options::default()
    }
}

pub fn create_server_info(maxmemory_policy: &str) -> ServerInfo {
    ServerInfo::from_fields(|name| (name == "maxmemory_policy").then(|| maxmemory_policy.into()))
}

pub fn parse_policy(rules: &str) -> Rc<Policy> {
    let mut policy = Policy::default();
    policy.replace_rules(text::parse_policy(rules.as_bytes()).unwrap());
    policy.into()
}

#[track_caller]
pub fn find_shape<'a>(report: &'a Report, pattern: &str) -> &'a Shape {
    let shape = report.unruled_shapes.iter().find(|shape| shape.pattern == pattern);
    shape.unwrap_or_else(|| panic!("no shape {pattern} in\n{}", report.to_lines().join("\n")))
}
