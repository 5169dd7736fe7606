//! Evaluates a write against the rules, from its arguments.

use std::fmt;
use std::rc::Rc;

use super::duration::DurationText;
use super::rule::{Mode, Rule, Settings};
use crate::syntax::builtin::Builtin;
use crate::syntax::expiry::Expiry;
use crate::syntax::write::Target;
use crate::types::{KeyState, KeyType, KeyTypeSet, Millis};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Omitted,
    /// `KEEPTTL` on a key that has none.
    KeepTtlWithoutTtl,
    Persist,
    OverMax,
}

/// The `TTLPOLICY` error. It names the pattern and the fix, never the key.
#[derive(Debug)]
pub enum TtlPolicyError {
    ByRule { rule: Rc<Rule>, violation: Violation, command: Builtin },
    WouldDropTtl,
}

impl Violation {
    /// The violation of `expiry` under a rule that allows TTLs up to `max`.
    #[inline]
    pub fn from_expiry(
        expiry: Expiry,
        max: Option<Millis>,
        now: impl Fn() -> Millis,
    ) -> Option<Self> {
        match expiry {
            Expiry::Keep => None,
            Expiry::Omitted => Some(Self::Omitted),
            Expiry::Persist => Some(Self::Persist),
            Expiry::Expires(time) => (max? < time.get_ttl(now)).then_some(Self::OverMax),
        }
    }
}

impl Settings {
    /// How a write violates this rule, based on its arguments alone.
    pub fn find_violation(
        &self,
        expiry: Expiry,
        target: Target,
        now: impl Fn() -> Millis,
    ) -> Option<Violation> {
        let may_cover = target == Target::AnyType || self.types.contains(KeyType::String);
        Violation::from_expiry(expiry, self.max, now).filter(|_| may_cover)
    }

    /// Whether `violation` still applies once the state of the key is known.
    pub fn confirm_violation(
        &self,
        violation: Violation,
        target: Target,
        key: Option<KeyState>,
    ) -> bool {
        let is_covered = match (target, key) {
            (Target::Overwrite, _) | (Target::OnlyStrings, None) => true,
            (Target::OnlyStrings, Some(key)) => key.key_type == KeyType::String,
            (Target::AnyType, Some(key)) => self.types.contains(key.key_type) && !key.has_field_ttl,
            // It may be a hash that was just deleted, which the rule does not cover.
            (Target::AnyType, None) => self.types == KeyTypeSet::ANY,
        };
        is_covered && (violation != Violation::Persist || key.is_some_and(|key| key.ttl.is_some()))
    }
}

/// What `SAFE.SET` does with a write.
#[derive(Debug)]
pub enum SafeSetDecision {
    Write,
    /// The key is written with this TTL instead of the command's.
    Repair(Millis),
    Refuse(Violation),
    /// The write is refused if its condition is met.
    WouldDropTtl,
}

/// `rule` is the key's rule, unless that is `exempt`.
pub fn decide_safe_set(
    rule: Option<&Settings>,
    expiry: Expiry,
    has_ttl: impl FnOnce() -> bool,
    now: impl Fn() -> Millis,
) -> SafeSetDecision {
    let has_ttl = matches!(expiry, Expiry::Omitted | Expiry::Keep) && has_ttl();
    let rule = rule.filter(|rule| rule.mode.is_enforcing() && rule.types.contains(KeyType::String));
    let violation = rule.and_then(|rule| match expiry {
        Expiry::Keep if !has_ttl => Some(Violation::KeepTtlWithoutTtl),
        _ => Violation::from_expiry(expiry, rule.max, now),
    });
    let Some((rule, violation)) = rule.zip(violation) else {
        let drops_ttl = has_ttl && expiry == Expiry::Omitted;
        return if drops_ttl { SafeSetDecision::WouldDropTtl } else { SafeSetDecision::Write };
    };
    let ttl = if violation == Violation::OverMax { rule.max } else { rule.ttl };
    let repair_ttl = ttl.filter(|_| rule.mode == Mode::Repair && violation != Violation::Persist);
    repair_ttl.map_or(SafeSetDecision::Refuse(violation), SafeSetDecision::Repair)
}

impl fmt::Display for TtlPolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::ByRule { rule, violation, command } = self else {
            return f
                .write_str("this write would drop the key's TTL: add EX, PX, KEEPTTL or PERSIST");
        };
        write!(f, "keys matching '{}' ", rule.format_pattern())?;
        let hint = match (violation, command) {
            (Violation::OverMax, _) => {
                let max = DurationText(rule.settings.max.unwrap_or_default());
                return write!(f, "may live at most {max}: shorten the TTL, or check its unit");
            }
            (Violation::Persist, _) => "set a new one instead of PERSIST",
            (Violation::KeepTtlWithoutTtl, _) => "add EX or PX, as there is none to keep",
            (_, Builtin::SetNx) => "use SET with NX and EX or PX",
            (_, Builtin::GetSet) => "use SET with GET and EX or PX",
            (_, Builtin::MSet) => "use MSETEX with EX or PX",
            (_, Builtin::MSetNx) => "use MSETEX with NX and EX or PX",
            _ => "add EX or PX",
        };
        write!(f, "need a TTL: {hint}")
    }
}
