//! The imports that the commands share.

pub use safestr_core::keyspace::{Keyspace, OpenKey};
pub use safestr_core::syntax::StringError;
pub use safestr_core::syntax::builtin::Builtin;
pub use safestr_core::syntax::expiry::Expiry;
pub use safestr_core::syntax::options::{Grammar, Options};
pub use safestr_core::syntax::token::PackedToken;
pub use safestr_core::syntax::write::Write;

pub use super::arguments::*;
pub use crate::error::{Error, Result};
pub use crate::hooks::command_check::{check_safe_set, check_write};
pub use crate::hooks::engine::{get_policy, with_engine};
pub(super) use crate::host::{
    Arg, Argv, CallReply, Command, CommandEntry, Ctx, Key, KeyAccess, KeyIndexes, KeySpec,
    LongDouble, NotificationScope, OpenMode, OwnedStr, Reply, ReplyView, SERVER, Spec, Str,
    get_time, get_uptime, shared_str, static_str,
};
