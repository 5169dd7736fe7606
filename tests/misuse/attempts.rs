//! Each function could crash a server, and must not compile. `tests/server/soundness.rs` checks
//! that.

use std::cell::Cell;

use safestr_core::syntax::builtin::Builtin;

use crate::host::{Ctx, Global, OpenMode, Str};

static COUNTER: Global<Cell<u8>> = Global::new(Cell::new(0));

fn delete_key_by_command_while_value_is_borrowed(ctx: &mut Ctx, name: &Str) -> usize {
    let key = ctx.open_key(name, OpenMode::Read).unwrap();
    let value = key.read_value().unwrap();
    _ = ctx.call_replicated(Builtin::Del, &[name]); // error E0499
    value.as_ref().len()
}

fn delete_key_by_handle_while_value_is_borrowed(ctx: &mut Ctx, name: &Str) -> usize {
    let key = ctx.open_key(name, OpenMode::Write).unwrap();
    let value = key.read_value().unwrap();
    _ = key.delete(); // error E0505
    value.as_ref().len()
}

fn delete_open_key(ctx: &mut Ctx, name: &Str) {
    let _key = ctx.open_key(name, OpenMode::Read);
    _ = ctx.as_detached().call_replicated(Builtin::Del, &[name]); // error E0499
}

fn send_context_to_thread(ctx: &'static Ctx) {
    std::thread::spawn(move || COUNTER.get(ctx).set(1)); // error E0277
}

fn send_global_to_thread(ctx: &Ctx) {
    let counter = COUNTER.get(ctx);
    std::thread::spawn(move || counter.set(1)); // error E0277
}
