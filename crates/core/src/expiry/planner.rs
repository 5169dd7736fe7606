//! Plans a change of one key's deadline. Deadlines are Unix times, and `None` is no TTL.

use super::history::{JournalView, find_original_deadline};
use super::jitter::JitterWindow;
use super::undo_record::{JournalEntry, Origin, UndoRecord};
use crate::policy::rule::{Settings, Verdict};
use crate::types::{Db, KeyState, KeyType, Millis};

#[derive(Clone, Copy, Debug)]
pub struct KeyView<'a> {
    pub db: Db,
    pub name: &'a [u8],
    pub key_type: KeyType,
    pub deadline: Option<Millis>,
    pub has_field_ttl: bool,
}

/// The caller appends `entry` to the journal, and then writes `new` if the key's deadline is still
/// `expected`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpiryChange {
    pub expected: Option<Millis>,
    pub new: Option<Millis>,
    pub entry: Option<JournalEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UndoSkip {
    /// No recorded change gave the key its deadline.
    NoRecord,
    Expired,
    /// The original deadline is earlier. The key may be in use, and after a lost record that
    /// deadline may be a rule's.
    WouldShorten,
    /// An enforcing rule would repair the key again.
    Covered,
}

impl KeyView<'_> {
    /// A key that has expired and is still present has a TTL of zero.
    #[inline]
    pub fn get_state(&self, now: Millis) -> KeyState {
        let ttl = self.deadline.map(|deadline| (deadline - now).max(0));
        KeyState { key_type: self.key_type, ttl, has_field_ttl: self.has_field_ttl }
    }
}

/// Plans the repair of a key that violates `rule`, or the renewal of one that has been written.
pub fn plan_repair(rule: &Settings, key: &KeyView, now: Millis) -> Option<ExpiryChange> {
    let state = key.get_state(now);
    let verdict = rule.evaluate_key(Some(state));
    let verdict = match verdict.is_violation() {
        true => verdict,
        false => rule.needs_renewal(state).then_some(Verdict::Ok)?,
    };
    // One millisecond less differs from every deadline that a client derives from the same TTL later.
    let deadline = now + (rule.get_repair_ttl(verdict)? - 1).max(1);
    Some(create_change(rule, key, deadline, Origin::Repair))
}

/// Plans a renewal that is too urgent to wait for replication: it adds a tenth of `ttl` or more.
pub fn plan_extension(rule: &Settings, key: &KeyView, now: Millis) -> Option<ExpiryChange> {
    let (deadline, ttl) = key.deadline.zip(rule.ttl)?;
    plan_repair(rule, key, now).filter(|change| change.new >= Some(deadline + ttl / 10))
}

pub fn plan_sweep(
    rule: &Settings,
    key: &KeyView,
    now: Millis,
) -> Option<(ExpiryChange, JitterWindow)> {
    let ttls = rule.get_sweep_ttl_range(rule.evaluate_key(Some(key.get_state(now))))?;
    let window = JitterWindow(now + ttls.start..now + ttls.end);
    Some((create_change(rule, key, window.choose_deadline(key.name), Origin::Sweep), window))
}

/// `rule` is the key's rule now, if it has one.
pub fn plan_undo(
    rule: Option<&Settings>,
    key: &KeyView,
    journals: &[JournalView],
    now: Millis,
) -> Result<ExpiryChange, UndoSkip> {
    let deadline = key.deadline.ok_or(UndoSkip::NoRecord)?;
    let original_deadline =
        find_original_deadline(journals, key.db, key.name, deadline).ok_or(UndoSkip::NoRecord)?;
    let restored_key = KeyView { deadline: original_deadline, ..*key };
    if deadline <= now {
        Err(UndoSkip::Expired)
    } else if original_deadline.is_some_and(|original_deadline| original_deadline <= deadline) {
        Err(UndoSkip::WouldShorten)
    } else if rule.is_some_and(|rule| plan_repair(rule, &restored_key, now).is_some()) {
        Err(UndoSkip::Covered)
    } else {
        Ok(ExpiryChange { expected: key.deadline, new: original_deadline, entry: None })
    }
}

fn create_change(rule: &Settings, key: &KeyView, deadline: Millis, origin: Origin) -> ExpiryChange {
    let previous_deadline = key.deadline.unwrap_or(UndoRecord::NO_TTL_SENTINEL);
    let record = UndoRecord::new(key.db, key.name, deadline, previous_deadline);
    // The records of later renewals lead back to this one.
    let retention_deadline = if rule.renew { Millis::MAX } else { deadline };
    let entry = Some(JournalEntry { record, origin, retention_deadline });
    ExpiryChange { expected: key.deadline, new: Some(deadline), entry }
}
