//! Every error that a user can get. Each message starts with its error code.

use std::path::PathBuf;

use safestr_core::policy::error::{PolicyError, QuotedToken, RuleError};
use safestr_core::policy::file::PolicyFileError;
use safestr_core::policy::violation::TtlPolicyError;
use safestr_core::syntax::StringError;
use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::expire::ExpireError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    String(#[from] StringError),
    #[error(transparent)]
    Expire(#[from] ExpireError),
    #[error("TTLPOLICY {0}")]
    PolicyViolation(TtlPolicyError),
    #[error("ERR {0}")]
    Policy(Box<PolicyError>),
    /// The error reply of a nested built-in command.
    #[error("{0}")]
    Nested(String),
    #[error(
        "NOPERM this user has no permissions to run the '{}' command with these arguments",
        .0.name().to_ascii_lowercase()
    )]
    PermissionDenied(Builtin),
    #[error(
        "NOPERM Redis 6.2 does not tell who runs a script, and a user who could be running this \
         one has no permissions to run the '{}' command",
        .0.name().to_ascii_lowercase()
    )]
    PermissionDeniedInScript(Builtin),
    #[error("ERR safestr needs the {} command for this, but it is renamed or disabled", .0.name())]
    MissingCommand(Builtin),
    #[error("ERR the server returned no reply to a nested {}", .0.name())]
    NoReply(Builtin),
    #[error("OOM command not allowed when used memory > 'maxmemory'.")]
    OutOfMemory,
    #[error("TRYAGAIN this node does not currently serve the key")]
    KeyNotServed,
    #[error("CROSSSLOT Keys in request don't hash to the same slot")]
    CrossSlot,
    #[error("READONLY You can't write against a read only replica.")]
    ReadOnly,
    #[error("ERR cannot read the undo journal: {0}")]
    Journal(std::io::Error),
    #[error("ERR cannot {0} the policy-file {path}: {2}", path = .1.display())]
    PolicyFileIo(&'static str, PathBuf, std::io::Error),
    #[error("ERR {path}:{1}", path = .0.display())]
    PolicyFileSyntax(PathBuf, Box<PolicyFileError>),
    #[error(
        "ERR no policy-file is set: add policy-file=<path> to the module's load arguments, or use \
         SAFE.POLICY SAVE CONFIG"
    )]
    NoPolicyFile,
    #[error(
        "ERR cannot save the rules in the config file: {0}. Add policy-file=<path> to the module's \
         load arguments instead"
    )]
    CannotSaveConfig(String),
    #[error("TRYAGAIN safestr cannot run a command during one of its own calls to the server")]
    EngineBusy,
    #[error("ERR safestr failed to subscribe to {0}")]
    Subscribe(String),
    #[error("ERR unknown subcommand {0}. Try {name} HELP.", name = .1.to_ascii_uppercase())]
    UnknownSubcommand(QuotedToken, &'static str),
    #[error("ERR {0}")]
    Usage(&'static str),
    #[error("ERR {0}")]
    Argument(#[from] RuleError),
    #[error("UNBLOCKED client unblocked via CLIENT UNBLOCK")]
    Unblocked,
    #[error("ERR safestr failed to register {0}")]
    Register(&'static str),
    #[error("ERR safestr needs Redis 6.2 or later")]
    UnsupportedServer,
    #[error("ERR internal error in safestr; see the server log for its location")]
    Internal,
}

impl Error {
    /// The message without its error code, for the log and for `CONFIG SET`, which adds a code.
    pub fn get_message(&self) -> String {
        let text = self.to_string();
        text.split_once(' ').map_or("", |(_, message)| message).to_string()
    }
}

impl From<PolicyError> for Error {
    fn from(error: PolicyError) -> Self {
        Self::Policy(Box::new(error))
    }
}
