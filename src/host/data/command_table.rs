//! Reads the server's tables of commands and modules.

use safestr_core::keyspace::command_table::{CommandInfo, CommandTable, KeyPositions, Provider};
use safestr_core::syntax::builtin::Builtin;

use crate::error::Result;
use crate::host::{Ctx, ReplyView, static_str};

/// Indexes in an entry of `COMMAND`. Subcommands are listed from Redis 7.0 on.
const CATEGORIES_INDEX: usize = 6;
const SUBCOMMANDS_INDEX: usize = 9;

impl Ctx {
    /// The table is empty if `COMMAND` is renamed. `is_own_command` identifies this module's
    /// commands.
    pub fn read_command_table(&mut self, is_own_command: impl Fn(&[u8]) -> bool) -> CommandTable {
        let mut table = CommandTable::default();
        let reply = self.call_local(Builtin::Command, &[]).ok();
        for command in reply.iter().flat_map(|reply| reply.as_view().iter_items()) {
            let name = command.get_item(0).as_bytes();
            // Redis 6.2 has no `module` flag, but gives a module's commands no ACL category.
            let has_no_category = command.get_item(CATEGORIES_INDEX).iter_items().count() == 0;
            let is_foreign_command =
                (has_flag(command, b"module") || has_no_category) && !is_own_command(name);
            let provider =
                if is_foreign_command { Provider::OtherModule } else { Provider::Server };
            let subcommands = command.get_item(SUBCOMMANDS_INDEX).iter_items();
            for entry in [command].into_iter().chain(subcommands) {
                let written_keys = parse_written_keys(entry);
                table.insert(name, CommandInfo { written_keys, provider });
            }
        }
        table
    }

    /// The paths and arguments that `CONFIG REWRITE` would write in `loadmodule` lines, without
    /// this module's own arguments, which mean the same without quotes. Needs Redis 7.0.
    pub fn list_load_arguments(&mut self) -> Result<Vec<Vec<u8>>> {
        let reply = self.call_local(Builtin::Module, &[static_str!(self, "LIST")])?;
        let has_path = |module: &ReplyView| !module.get_field(b"path").as_bytes().is_empty();
        let arguments = reply.as_view().iter_items().filter(has_path).flat_map(|module| {
            let is_own_module = module.get_field(b"name").as_bytes() == b"safestr";
            let arguments = module.get_field(b"args").iter_items().filter(move |_| !is_own_module);
            [module.get_field(b"path")].into_iter().chain(arguments)
        });
        Ok(arguments.map(|argument| argument.as_bytes().into()).collect())
    }
}

fn has_flag(command: ReplyView, flag: &[u8]) -> bool {
    command.get_item(2).iter_items().any(|item| item.as_bytes() == flag)
}

fn parse_written_keys(command: ReplyView) -> KeyPositions {
    let get_number = |index| command.get_item(index).as_integer().unwrap_or(0);
    match get_number(3) {
        _ if !has_flag(command, b"write") => KeyPositions::None,
        _ if has_flag(command, b"movablekeys") => KeyPositions::Any,
        ..=0 => KeyPositions::None,
        first_index => KeyPositions::Range {
            first_index: first_index as usize,
            last_index: get_number(4) as isize,
            step: get_number(5) as usize,
        },
    }
}
