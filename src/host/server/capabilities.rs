//! The server's version and capabilities, which the load detects once.

use std::ops::Deref;
use std::sync::OnceLock;

use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::condition::{Comparison, Condition};
use safestr_core::syntax::options::Options;

use crate::error::{Error, Result};

pub type Version = (u8, u8, u8);

/// `SET` stores a string of up to this length as `embstr`, unless it is an integer.
pub const MAX_EMBSTR_LEN: usize = 44;

pub struct Capabilities {
    /// For Valkey this is 7.2.4, the release that it was forked from.
    pub(in crate::host) redis_version: Version,
    pub(in crate::host) valkey_version: Option<Version>,
    pub is_cluster: bool,
    /// Indexed by `Comparison`: whether `SET` has that condition.
    pub(in crate::host) set_conditions: [bool; Comparison::ALL.len()],
    /// Indexed by `Builtin`: whether the command existed before the module registered its own.
    pub(in crate::host) commands: [bool; Builtin::ALL.len()],
}

pub struct Server(pub(in crate::host) OnceLock<Capabilities>);

pub static SERVER: Server = Server(OnceLock::new());

impl Deref for Server {
    type Target = Capabilities;

    #[inline]
    fn deref(&self) -> &Capabilities {
        self.0.get().expect("the load detects the capabilities first")
    }
}

impl Capabilities {
    pub fn is_valkey(&self) -> bool {
        self.valkey_version.is_some()
    }

    #[inline]
    pub fn has_command(&self, command: Builtin) -> bool {
        self.commands[command as usize]
    }

    /// Fails if `rename-command` has removed the command.
    pub fn require_command(&self, command: Builtin) -> Result<()> {
        if self.has_command(command) { Ok(()) } else { Err(Error::MissingCommand(command)) }
    }

    pub fn has_condition(&self, comparison: Comparison) -> bool {
        self.set_conditions[comparison as usize]
    }

    /// Whether `SET` accepts `NX` with `GET`, and `EXPIRE` accepts conditions.
    #[inline]
    pub fn has_redis_7_options(&self) -> bool {
        self.redis_version >= (7, 0, 0)
    }

    /// The forms of built-in commands that the module backports, as `INFO` names them.
    pub fn list_missing_forms(&self) -> Vec<String> {
        let is_missing = |&comparison: &Comparison| !self.has_condition(comparison);
        let keywords = Comparison::ALL.into_iter().filter(is_missing).map(Comparison::keyword);
        let forms = keywords.map(|keyword| format!("set-{}", keyword.to_lowercase()));
        let redis_7_forms = ["set-nx-get", "expire-options"].map(String::from).into_iter();
        forms.chain(redis_7_forms.filter(|_| !self.has_redis_7_options())).collect()
    }

    /// Whether the built-in `SET` accepts these options.
    #[inline]
    pub fn supports_options(&self, options: &Options) -> bool {
        match options.condition {
            Some(Condition::Value(comparison, _)) => self.has_condition(comparison),
            Some(Condition::Missing) if options.get => self.has_redis_7_options(),
            _ => true,
        }
    }

    /// Whether the server can safely request the key positions from a module's command. Newer
    /// servers do so on an I/O thread, and crash when they free the context of that request.
    pub fn supports_getkeys_api(&self) -> bool {
        if self.is_valkey() { !self.is_cluster } else { self.redis_version < (8, 1, 0) }
    }

    /// Whether this is a cluster that checks only the first key of a module's command.
    pub fn routes_by_first_key(&self) -> bool {
        self.is_cluster && !self.supports_getkeys_api()
    }

    /// Whether the key API can replace a call of `SET`. On Redis 8.0 it is no faster, and later
    /// releases raise an event for each key that `SET` replaces.
    #[inline]
    pub(in crate::host) fn can_set_by_api(&self) -> bool {
        self.redis_version < (8, 0, 0)
    }

    /// Whether a generic keyspace event may change its client's database.
    pub fn may_have_event_bug(&self) -> bool {
        self.valkey_version >= Some((8, 1, 0))
    }

    /// Whether the writes of one timer call reach replicas as one transaction.
    pub fn wraps_timers_in_multi(&self) -> bool {
        self.redis_version >= (7, 0, 0)
    }

    /// `CONFIG REWRITE` on Valkey 8.1.1 leaves a backslash or a quote unescaped, so the value is
    /// different or invalid at the next start.
    pub fn escapes_config_values(&self) -> bool {
        !matches!(self.valkey_version, Some((8, 1, _)))
    }

    /// Whether a string keeps the memory of its TTL after `SET` removes that TTL.
    pub(in crate::host) fn retains_ttl_memory(&self) -> bool {
        self.valkey_version >= Some((8, 1, 0))
    }

    /// Whether `MEMORY USAGE` excludes the name of the key.
    pub fn usage_omits_names(&self) -> bool {
        matches!(self.valkey_version, Some((8, 1, ..4)))
    }

    /// Redis 6.2 to 7.4 get only fixes, so the layout of their objects does not change.
    pub(in crate::host) fn has_fixed_layout(&self) -> bool {
        !self.is_valkey() && matches!(self.redis_version, (6, 2, _) | (7, 0 | 2 | 4, _))
    }

    /// A longer string is always `raw`, never `embstr` or `int`.
    pub(in crate::host) fn get_max_embedded_len(&self) -> usize {
        if self.is_valkey() { 256 } else { MAX_EMBSTR_LEN }
    }

    /// Whether the server stores a string that the module still references as it would an unshared
    /// one. Newer servers always copy it, to embed it with its key.
    pub(in crate::host) fn can_share_value(&self, len: usize) -> bool {
        len > self.get_max_embedded_len() && !self.is_valkey() && self.redis_version < (8, 0, 0)
    }
}
