//! The module's settings. Redis 6.2 has no settings for modules, so all but the policy can also be
//! given before the rules on the `loadmodule` line, as `name=value`.

use std::cell::Cell;

use super::load_arguments::LoadArguments;
use super::{policy_store, rules};
use crate::error::{Error, Result};
use crate::host::callbacks::config::{ApplyFn, Setting};
use crate::host::{Argv, Ctx, Global};
use crate::journal::get_journal;

pub const SETTINGS: &[Setting] = &[
    Setting { name: "policy", get: rules::get_setting, prepare_value: rules::prepare_setting },
    Setting {
        name: "direct-strings",
        get: get_direct_strings,
        prepare_value: prepare_direct_strings,
    },
    Setting { name: "journal-size", get: get_journal_size, prepare_value: prepare_journal_size },
];

/// Enough for a sweep of 16 million keys.
const DEFAULT_JOURNAL_SIZE: &[u8] = b"256mb";
const MIN_JOURNAL_BYTES: u64 = 64 << 10;

static DIRECT_STRINGS_SETTING: Global<Cell<bool>> = Global::new(Cell::new(true));

pub fn apply_load_arguments(ctx: &mut Ctx, args: Argv) -> Result<()> {
    let raw_arguments: Vec<_> = args.iter().map(|arg| arg.as_bytes()).collect();
    let arguments = LoadArguments::parse(&raw_arguments);
    prepare_direct_strings(ctx, arguments.direct_strings.unwrap_or(b"yes"))?(ctx);
    prepare_journal_size(ctx, arguments.journal_size.unwrap_or(DEFAULT_JOURNAL_SIZE))?(ctx);
    let file_rules = policy_store::init_store(ctx, &raw_arguments)?;
    rules::init_rules(ctx, arguments.rules, file_rules)
}

fn get_direct_strings(ctx: &mut Ctx) -> Vec<u8> {
    if DIRECT_STRINGS_SETTING.get(ctx).get() { "yes" } else { "no" }.into()
}

fn prepare_direct_strings(_: &mut Ctx, text: &[u8]) -> Result<ApplyFn> {
    let is_enabled = match &*text.to_ascii_lowercase() {
        b"yes" => true,
        b"no" => false,
        _ => return Err(Error::Usage("direct-strings must be yes or no")),
    };
    Ok(Box::new(move |ctx| {
        DIRECT_STRINGS_SETTING.get(ctx).set(is_enabled);
        ctx.set_direct_access(is_enabled);
    }))
}

fn get_journal_size(ctx: &mut Ctx) -> Vec<u8> {
    get_journal(ctx).get_max_bytes().to_string().into()
}

fn prepare_journal_size(_: &mut Ctx, text: &[u8]) -> Result<ApplyFn> {
    // `mb` in redis.conf is `MiB` in the `bytesize` crate.
    let text = String::from_utf8_lossy(text).to_lowercase();
    let text = text.replace("kb", "kib").replace("mb", "mib").replace("gb", "gib");
    let Ok(bytesize::ByteSize(max_bytes @ (0 | MIN_JOURNAL_BYTES..))) = text.parse() else {
        return Err(Error::Usage("journal-size must be 0, or a size from 64kb up, such as 256mb"));
    };
    Ok(Box::new(move |ctx| get_journal(ctx).set_max_bytes(max_bytes)))
}
