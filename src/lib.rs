//! safestr: a Redis module that enforces TTL rules by key pattern, and gives older servers the
//! compare-and-set of Redis 8.4. `docs/architecture.md` follows a `SET` through it.
//!
//! Each layer uses only those below it:
//!
//! - [`commands`]: the command table, and one file for each command.
//! - [`hooks`]: turns the filter, events and the timer into calls of the engine.
//! - [`journal`]: the thread that writes the records for `SAFE.UNDO`.
//! - [`host`]: the safe wrapper around the module API. It contains all `unsafe` code.
//! - [`error`]: every error that a user can get.
//! - [`safestr_core`]: the rules, the engine and the audit, which need no server.

mod commands;
mod config_file;
mod error;
mod hooks;
mod host;
mod journal;
#[cfg(safestr_misuse)]
#[path = "../tests/misuse/attempts.rs"]
mod misuse;

use crate::error::Result;
use crate::host::callbacks::{config, info, load::export_on_load};
use crate::host::{Argv, Ctx};

export_on_load!(load_module);

/// Hooks are installed last: before Redis 7.2, a failed load leaves them dangling.
fn load_module(ctx: &mut Ctx, args: Argv) -> Result<()> {
    commands::register_commands(ctx)?;
    hooks::create_engine(ctx, commands::PROBE_COMMAND)?;
    hooks::settings::apply_load_arguments(ctx, args)?;
    config::register_settings(ctx, hooks::settings::SETTINGS)?;
    info::register_section::<commands::ModuleInfo>(ctx);
    hooks::install_hooks(ctx, commands::is_own_command)
}
