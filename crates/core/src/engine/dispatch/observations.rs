//! Selects the events that [`crate::engine::observer::Observer`] records.

use super::Engine;
use crate::keyspace::Keyspace;
use crate::keyspace::event::KeyEvent;
use crate::policy::observation::Behavior;
use crate::policy::rule::{Mode, Settings};

impl<K: Keyspace> Engine<K> {
    pub(super) fn observe_removal(&mut self, event: &KeyEvent<K::Name>) {
        let (db, name) = (event.db, event.key.as_ref());
        if event.name == b"expired"
            && self
                .policy
                .find_non_exempt_rule(db, name)
                .is_some_and(|rule| rule.settings.mode == Mode::Audit)
        {
            self.observer.record_expiration(db, name);
        }
    }

    /// A diff has no event name. It is a generic write without a deadline only after a `PERSIST`.
    #[cold]
    #[inline(never)]
    pub(super) fn observe_generic_write(
        &mut self,
        keyspace: &mut K,
        event: &KeyEvent<K::Name>,
        rule: &Settings,
    ) {
        if rule.mode == Mode::Audit
            && matches!(event.name, b"persist" | b"")
            && keyspace.is_client_write(keyspace.get_server_state(), event.key)
            && let Some(key) = keyspace.get_key(event.db, event.key)
            && key.deadline.is_none()
        {
            self.observer.record_behavior(Behavior::Persisted, &key);
        }
    }
}
