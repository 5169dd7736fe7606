//! The command table. To add a command, write its file and add an entry.

mod arguments;
mod audit;
mod conditional_set;
mod delex;
mod digest;
mod expiretime;
mod increx;
mod info;
mod inspect;
mod internal;
mod journal;
mod log;
mod msetex;
mod policy;
mod prelude;
mod route;
mod safe_set;
mod scan;
mod undo;

pub use info::ModuleInfo;
pub use internal::PROBE_COMMAND;

use crate::error::Result;
use crate::host::{CommandEntry, Ctx, SERVER};
use Registration::{Always, Backport, Conditional};

enum Registration {
    Always,
    /// A command of newer servers, which is registered under its real name where it is missing.
    Backport,
    Conditional(fn() -> bool),
}

const COMMANDS: &[(CommandEntry, Registration)] = &[
    (CommandEntry::new::<safe_set::SafeSet>(), Always),
    (CommandEntry::new::<inspect::Inspect>(), Always),
    (CommandEntry::new::<policy::Policy>(), Always),
    (CommandEntry::new::<log::Log>(), Always),
    (CommandEntry::new::<scan::Scan>(), Always),
    (CommandEntry::new::<audit::Audit>(), Always),
    (CommandEntry::new::<undo::Undo>(), Always),
    (CommandEntry::new::<journal::Journal>(), Always),
    (CommandEntry::new::<internal::Ping>(), Always),
    (CommandEntry::new::<route::RouteSet>(), Always),
    (CommandEntry::new::<route::RouteString>(), Always),
    (CommandEntry::new::<route::RouteExpire>(), Always),
    (CommandEntry::new::<internal::CrossSlot>(), Conditional(|| SERVER.routes_by_first_key())),
    (CommandEntry::new::<internal::Probe>(), Conditional(|| SERVER.may_have_event_bug())),
    (CommandEntry::new::<delex::DelEx>(), Backport),
    (CommandEntry::new::<digest::Digest>(), Backport),
    (CommandEntry::new::<msetex::MSetEx>(), Backport),
    (CommandEntry::new::<increx::IncrEx>(), Backport),
    (CommandEntry::new::<expiretime::ExpireTime>(), Backport),
    (CommandEntry::new::<expiretime::PExpireTime>(), Backport),
];

pub fn is_own_command(name: &[u8]) -> bool {
    COMMANDS.iter().any(|(entry, _)| name.eq_ignore_ascii_case(entry.spec.name.as_bytes()))
}

pub fn register_commands(ctx: &mut Ctx) -> Result<()> {
    let mut backports = SERVER.list_missing_forms();
    for (entry, registration) in COMMANDS {
        match registration {
            Conditional(is_needed) if !is_needed() => continue,
            Backport if ctx.has_command(entry.spec.name) => continue,
            Backport => backports.push(entry.spec.name.into()),
            _ => {}
        }
        entry.register_command(ctx)?;
    }
    info::BACKPORTS.get(ctx).replace(backports);
    Ok(())
}
