//! One rule, and its verdict on a key.

use std::cmp::Reverse;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use super::counters::Counters;
use super::duration::{DurationText, SECOND};
use super::glob::Glob;
use crate::types::{Db, KeyState, KeyTypeSet, Millis};

pub const MAX_RULES: usize = 10_000;
pub const MAX_PATTERN_LEN: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Audit,
    Repair,
    Reject,
    Exempt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Settings {
    pub mode: Mode,
    /// Always set under `repair` and `reject`.
    pub ttl: Option<Millis>,
    pub max: Option<Millis>,
    pub types: KeyTypeSet,
    pub grace: Millis,
    pub sweep: bool,
    /// Each write extends the key's TTL to at least `ttl`.
    pub renew: bool,
    /// The one database that the rule applies in, or `None` for all.
    pub db: Option<Db>,
}

/// Identifies a rule within one [`super::Policy`], which never reuses an id. A rule that replaces
/// one with the same pattern and `db` keeps its id. The default is that of a rule in no policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuleId(pub(super) u64);

impl From<RuleId> for u64 {
    fn from(id: RuleId) -> Self {
        id.0
    }
}

#[derive(Debug)]
pub struct Rule {
    pub(super) id: RuleId,
    /// The pattern as it was written.
    pub pattern: Box<[u8]>,
    pub glob: Glob,
    pub settings: Settings,
    /// Shared with the rule that this one replaced, so that an edit keeps the counts.
    pub counters: Rc<Counters>,
    pub(super) prefix_len: usize,
    pub(super) is_prefix: bool,
    pub(super) literal_len: usize,
    pub(super) digest: u64,
}

/// Of two rules that match a key, the greater one applies. Fields are compared in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Precedence<'a> {
    literal_len: usize,
    has_db: bool,
    is_audit: bool,
    ttl: Option<Millis>,
    pattern: Reverse<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    NoTtl,
    OverMax,
    /// A hash with field TTLs manages its own expiry.
    FieldTtl,
    OtherType,
    Exempt,
}

impl Mode {
    pub fn parse_name(name: &[u8]) -> Option<Self> {
        let modes = [Self::Audit, Self::Repair, Self::Reject, Self::Exempt];
        modes.into_iter().find(|mode| name.eq_ignore_ascii_case(mode.name().as_bytes()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Audit => "audit",
            Self::Repair => "repair",
            Self::Reject => "reject",
            Self::Exempt => "exempt",
        }
    }

    pub fn is_enforcing(self) -> bool {
        matches!(self, Self::Repair | Self::Reject)
    }
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::NoTtl => "no-ttl",
            Self::OverMax => "over-max",
            Self::FieldTtl => "field-ttl",
            Self::OtherType => "other-type",
            Self::Exempt => "exempt",
        }
    }

    pub fn is_violation(self) -> bool {
        matches!(self, Self::NoTtl | Self::OverMax)
    }
}

impl Settings {
    const DEFAULT_GRACE: Millis = SECOND;

    pub fn new(mode: Mode) -> Self {
        let types = if mode == Mode::Exempt { KeyTypeSet::NONE } else { KeyTypeSet::STRING };
        let grace = Self::DEFAULT_GRACE;
        Self { mode, ttl: None, max: None, types, grace, sweep: false, renew: false, db: None }
    }

    pub fn exceeds_max(&self, ttl: Millis) -> bool {
        self.max.is_some_and(|max| ttl > max)
    }

    /// `None` is a missing key.
    pub fn evaluate_key(&self, key: Option<KeyState>) -> Verdict {
        match key {
            _ if self.mode == Mode::Exempt => Verdict::Exempt,
            Some(key) if !self.types.contains(key.key_type) => Verdict::OtherType,
            Some(key) if key.has_field_ttl => Verdict::FieldTtl,
            Some(KeyState { ttl: None, .. }) => Verdict::NoTtl,
            Some(KeyState { ttl: Some(ttl), .. }) if self.exceeds_max(ttl) => Verdict::OverMax,
            _ => Verdict::Ok,
        }
    }

    /// Whether this rule extends TTLs. Under `audit`, `renew` does not.
    pub fn is_renewing(&self) -> bool {
        self.renew && self.mode.is_enforcing()
    }

    /// Whether a key that is written with `ttl` needs neither a repair nor a renewal.
    pub fn accepts_ttl(&self, ttl: Millis) -> bool {
        let is_too_short = self.is_renewing() && Some(ttl) < self.ttl;
        !is_too_short && !self.exceeds_max(ttl)
    }

    /// Whether a key that has just been written needs a renewal. One that has expired gets none.
    pub fn needs_renewal(&self, key: KeyState) -> bool {
        self.is_renewing()
            && self.types.contains(key.key_type)
            && key.ttl > Some(0)
            && key.ttl < self.ttl
    }

    /// The TTL that a repair or a renewal sets, or `None` if this rule makes no change.
    pub fn get_repair_ttl(&self, verdict: Verdict) -> Option<Millis> {
        match verdict {
            Verdict::NoTtl | Verdict::Ok if self.is_renewing() => self.get_max_jittered_ttl(),
            Verdict::NoTtl if self.mode.is_enforcing() => self.ttl,
            Verdict::OverMax if self.mode.is_enforcing() => self.max,
            _ => None,
        }
    }

    /// The range of TTLs that a sweep chooses from, so that old keys do not all expire together.
    pub fn get_sweep_ttl_range(&self, verdict: Verdict) -> Option<Range<Millis>> {
        let (ttl, max_ttl) = self.ttl.zip(self.get_max_jittered_ttl())?;
        match verdict {
            Verdict::NoTtl if max_ttl > ttl => Some(ttl..max_ttl),
            Verdict::NoTtl => Some(ttl - ttl / 10..ttl + Millis::from(ttl < 10)),
            Verdict::OverMax => self.max.map(|max| (max - 1).max(1)..max.max(2)),
            _ => None,
        }
    }

    /// `ttl` plus a tenth, capped at `max`.
    fn get_max_jittered_ttl(&self) -> Option<Millis> {
        self.ttl.map(|ttl| (ttl + ttl / 10).min(self.max.unwrap_or(Millis::MAX)))
    }
}

/// The mode and the options that differ from their defaults, as policy text.
impl fmt::Display for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let defaults = Self::new(self.mode);
        let grace = (self.grace != defaults.grace).then_some(self.grace);
        f.write_str(self.mode.name())?;
        for (name, value) in [("ttl", self.ttl), ("max", self.max), ("grace", grace)] {
            value.map_or(Ok(()), |value| write!(f, " {name} {}", DurationText(value)))?;
        }
        if self.types != defaults.types {
            write!(f, " type {}", self.types)?;
        }
        self.db.map_or(Ok(()), |db| write!(f, " db {db}"))?;
        let flags = [(" renew", self.renew), (" sweep", self.sweep)];
        flags.iter().filter(|(_, is_set)| *is_set).try_for_each(|(name, _)| f.write_str(name))
    }
}

impl Rule {
    pub fn new(pattern: &[u8], settings: Settings) -> Self {
        let (glob, mut hasher) = (Glob::new(pattern), xxhash_rust::xxh3::Xxh3::new());
        (&glob, settings).hash(&mut hasher);
        Self {
            id: RuleId::default(),
            digest: hasher.finish(),
            pattern: pattern.into(),
            settings,
            counters: Rc::default(),
            prefix_len: glob.get_prefix().len(),
            is_prefix: glob.is_prefix(),
            literal_len: glob.count_literal_bytes(),
            glob,
        }
    }

    #[inline]
    pub fn id(&self) -> RuleId {
        self.id
    }

    /// A policy has at most one rule with this key.
    pub(super) fn get_index_key(&self) -> (&Glob, Option<Db>) {
        (&self.glob, self.settings.db)
    }

    pub fn applies_in_db(&self, db: Db) -> bool {
        self.settings.db.is_none_or(|rule_db| rule_db == db)
    }

    pub(super) fn get_precedence(&self) -> Precedence<'_> {
        Precedence {
            literal_len: self.literal_len,
            has_db: self.settings.db.is_some(),
            is_audit: self.settings.mode == Mode::Audit,
            ttl: self.settings.ttl,
            pattern: Reverse(&self.pattern),
        }
    }

    /// Whether this rule may take precedence over `other` for some key, based on their prefixes.
    pub fn may_override(&self, other: &Self) -> bool {
        let (prefix, other_prefix) = (self.glob.get_prefix(), other.glob.get_prefix());
        self.get_precedence() > other.get_precedence()
            && (prefix.starts_with(&other_prefix) || other_prefix.starts_with(&prefix))
    }

    /// The pattern, escaped for one line of a log or an error.
    pub fn format_pattern(&self) -> String {
        escape_bytes(&self.pattern)
    }
}

/// Formats the rule as policy text, escaped for one line of a log.
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.format_pattern(), self.settings)
    }
}

/// Writes each byte outside printable ASCII as `\xHH`.
pub fn escape_bytes(bytes: &[u8]) -> String {
    let escape_byte = |&byte: &u8| match byte {
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    bytes.iter().map(escape_byte).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sweep_jitter_is_a_tenth_above_ttl_or_else_below() {
        let get_range = |max, verdict| {
            Settings { ttl: Some(100), max, ..Settings::new(Mode::Repair) }
                .get_sweep_ttl_range(verdict)
        };
        assert_eq!(get_range(None, Verdict::NoTtl), Some(100..110));
        assert_eq!(get_range(Some(104), Verdict::NoTtl), Some(100..104));
        assert_eq!(get_range(Some(100), Verdict::NoTtl), Some(90..100));
        assert_eq!(get_range(Some(500), Verdict::OverMax), Some(499..500));
        assert_eq!(get_range(None, Verdict::Ok), None);
    }
}
