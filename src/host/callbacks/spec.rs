//! A command's metadata, and its conversion to the module API's structs.

use std::ffi::{CStr, c_int};
use std::iter::StepBy;
use std::ops::Range;
use std::ptr::{null, null_mut};

use redis_module::raw::{RedisModuleCommandArg as RawArg, *};

use crate::host::{Argv, OK, SERVER};

pub struct Spec {
    /// In lower case; `parent|child` for a subcommand.
    pub name: &'static str,
    /// The release that added the command.
    pub since_version: &'static CStr,
    pub summary: &'static CStr,
    pub complexity: &'static CStr,
    /// The number of arguments, including the name. A negative value is a minimum.
    pub arity: i32,
    /// In the format of `RedisModule_CreateCommand`.
    pub flags: &'static str,
    pub categories: &'static CStr,
    pub keys: KeySpec,
    pub args: &'static [Arg],
}

/// What a command does to a key, which determines the ACL key permissions that it needs.
#[derive(Clone, Copy)]
pub enum KeyAccess {
    Metadata,
    Read,
    Overwrite,
    Update,
    Delete,
    /// Writes without needing the read permission. A command that may also read checks that itself:
    /// variable flags would cost cluster clients a `COMMAND GETKEYS` for each call.
    Modify,
}

pub type KeyIndexes = StepBy<Range<usize>>;
/// Finds the keys in arguments that may be malformed. Without `supports_getkeys_api`, the server
/// knows only the first key, and the command must check the others itself.
pub type KeyFinder = fn(Argv) -> Option<(KeyIndexes, KeyAccess)>;

#[derive(Clone, Copy)]
pub enum KeySpec {
    None,
    /// The first argument.
    First(KeyAccess),
    /// `numkeys key value [key value …]`
    Counted(KeyFinder),
    Dynamic(KeyFinder),
    /// Arguments 2, 4, 6 and so on determine the slot, but need no permission.
    SlotOnly,
}

/// An argument, for `COMMAND DOCS` and redis-cli's hints.
#[derive(Clone, Copy)]
pub struct Arg {
    name: &'static CStr,
    arg_type: RedisModuleCommandArgType,
    token: Option<&'static CStr>,
    flags: u32,
    children: &'static [Arg],
}

impl Spec {
    /// The most common values, for struct update syntax.
    pub const DEFAULT: Self = Self {
        name: "",
        since_version: c"0.1.0",
        summary: c"",
        complexity: c"O(1)",
        arity: 2,
        flags: "write deny-oom",
        categories: c"write string slow",
        keys: KeySpec::None,
        args: &[],
    };

    pub(super) fn matches_arity(&self, arg_count: usize) -> bool {
        let min_count = self.arity.unsigned_abs() as usize;
        arg_count == min_count || (self.arity < 0 && arg_count > min_count)
    }

    /// Requires Redis 7.0. Returns whether the server accepted the metadata.
    pub(super) fn set_command_info(&self, command: *mut RedisModuleCommand) -> bool {
        let version = RedisModuleCommandInfoVersion {
            version: 1,
            sizeof_historyentry: size_of::<RedisModuleCommandHistoryEntry>(),
            sizeof_keyspec: size_of::<RedisModuleCommandKeySpec>(),
            sizeof_arg: size_of::<RedisModuleCommandArg>(),
        };
        let mut key_specs = [self.keys.to_raw(), vec![TERMINATOR]].concat();
        let mut arrays = Vec::new();
        let tips = c"request_policy:multi_shard response_policy:all_succeeded";
        let info = RedisModuleCommandInfo {
            version: &version,
            summary: self.summary.as_ptr(),
            complexity: self.complexity.as_ptr(),
            since: self.since_version.as_ptr(),
            history: null_mut(),
            tips: if matches!(self.keys, KeySpec::Counted(_)) { tips.as_ptr() } else { null() },
            arity: self.arity,
            key_specs: if key_specs.len() > 1 { key_specs.as_mut_ptr() } else { null_mut() },
            args: to_raw_args(self.args, &mut arrays),
        };
        // SAFETY: each array ends in a zeroed entry, and the server copies them all.
        unsafe {
            let set_categories = RedisModule_SetCommandACLCategories;
            api!(RedisModule_SetCommandInfo)(command, &info) == OK
                && set_categories.is_none_or(|set| set(command, self.categories.as_ptr()) == OK)
        }
    }
}

impl KeyAccess {
    pub(super) fn to_flags(self) -> u32 {
        match self {
            Self::Metadata => REDISMODULE_CMD_KEY_RO,
            Self::Read => REDISMODULE_CMD_KEY_RO | REDISMODULE_CMD_KEY_ACCESS,
            Self::Overwrite => REDISMODULE_CMD_KEY_OW | REDISMODULE_CMD_KEY_UPDATE,
            Self::Update => Self::Modify.to_flags() | REDISMODULE_CMD_KEY_ACCESS,
            Self::Delete => REDISMODULE_CMD_KEY_RW | REDISMODULE_CMD_KEY_DELETE,
            Self::Modify => REDISMODULE_CMD_KEY_RW | REDISMODULE_CMD_KEY_UPDATE,
        }
    }
}

// SAFETY: all zeros is valid for this C struct, and terminates an array.
const TERMINATOR: RedisModuleCommandKeySpec = unsafe { std::mem::zeroed() };

impl KeySpec {
    fn to_raw(self) -> Vec<RedisModuleCommandKeySpec> {
        let new_range = |flags: u32, first_index, last_index, step| {
            let mut spec = RedisModuleCommandKeySpec { flags: flags.into(), ..TERMINATOR };
            spec.begin_search_type = RedisModuleKeySpecBeginSearchType_REDISMODULE_KSPEC_BS_INDEX;
            spec.find_keys_type = RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_RANGE;
            (spec.bs.index.pos, spec.fk.range.lastkey, spec.fk.range.keystep) =
                (first_index, last_index, step);
            spec
        };
        let new_counted = |flags| {
            let mut spec = new_range(KeyAccess::Overwrite.to_flags() | flags, 1, 0, 0);
            spec.find_keys_type = RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_KEYNUM;
            (spec.fk.keynum.firstkey, spec.fk.keynum.keystep) = (1, 2);
            spec
        };
        // A cluster routes only by specs with a fixed range. `NOT_KEY` limits a spec to routing.
        let routing_flags = KeyAccess::Overwrite.to_flags() | REDISMODULE_CMD_KEY_NOT_KEY;
        // This flag makes the server call the `KeyFinder`. With a `keynum` spec alone, most servers
        // check the ACL for only some of the keys.
        let variable_flags = REDISMODULE_CMD_KEY_VARIABLE_FLAGS;
        match (self, SERVER.supports_getkeys_api()) {
            (Self::None, _) => Vec::new(),
            (Self::First(access), _) => vec![new_range(access.to_flags(), 1, 0, 1)],
            (Self::SlotOnly, _) => vec![new_range(routing_flags, 2, -1, 2)],
            (Self::Counted(_), true) => vec![new_counted(variable_flags)],
            (Self::Counted(_), false) => vec![new_counted(0), new_range(routing_flags, 2, 0, 1)],
            (Self::Dynamic(_), false) => Self::First(KeyAccess::Modify).to_raw(),
            (Self::Dynamic(_), true) => {
                let mut spec = new_range(KeyAccess::Update.to_flags() | variable_flags, 1, 0, 0);
                spec.begin_search_type =
                    RedisModuleKeySpecBeginSearchType_REDISMODULE_KSPEC_BS_UNKNOWN;
                spec.find_keys_type = RedisModuleKeySpecFindKeysType_REDISMODULE_KSPEC_FK_UNKNOWN;
                vec![spec]
            }
        }
    }
}

impl Arg {
    pub const KEY: Self = Self::new(c"key", RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_KEY);
    pub const PATTERN: Self =
        Self::new(c"pattern", RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_PATTERN);

    const fn new(name: &'static CStr, arg_type: RedisModuleCommandArgType) -> Self {
        Self { name, arg_type, token: None, flags: 0, children: &[] }
    }

    pub const fn new_string(name: &'static CStr) -> Self {
        Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_STRING)
    }

    pub const fn new_integer(name: &'static CStr) -> Self {
        Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_INTEGER)
    }

    pub const fn new_double(name: &'static CStr) -> Self {
        Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_DOUBLE)
    }

    pub const fn new_unix_time(name: &'static CStr) -> Self {
        Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_UNIX_TIME)
    }

    /// A token without a value.
    pub const fn new_keyword(name: &'static CStr, token: &'static CStr) -> Self {
        Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_PURE_TOKEN).with_token(token)
    }

    pub const fn new_one_of(name: &'static CStr, children: &'static [Arg]) -> Self {
        Self { children, ..Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_ONEOF) }
    }

    pub const fn new_block(name: &'static CStr, children: &'static [Arg]) -> Self {
        Self { children, ..Self::new(name, RedisModuleCommandArgType_REDISMODULE_ARG_TYPE_BLOCK) }
    }

    pub const fn with_token(self, token: &'static CStr) -> Self {
        Self { token: Some(token), ..self }
    }

    pub const fn optional(self) -> Self {
        Self { flags: self.flags | REDISMODULE_CMD_ARG_OPTIONAL, ..self }
    }

    pub const fn repeated(self) -> Self {
        Self { flags: self.flags | REDISMODULE_CMD_ARG_MULTIPLE, ..self }
    }
}

/// `arrays` keeps the returned array and its nested arrays alive.
fn to_raw_args(args: &[Arg], arrays: &mut Vec<Vec<RawArg>>) -> *mut RawArg {
    if args.is_empty() {
        return null_mut();
    }
    // SAFETY: all zeros is valid for this C struct, and terminates an array.
    let terminator: RawArg = unsafe { std::mem::zeroed() };
    let to_raw_arg = |arg: &Arg| RawArg {
        name: arg.name.as_ptr(),
        type_: arg.arg_type,
        key_spec_index: if arg.arg_type == Arg::KEY.arg_type { 0 } else { -1 },
        token: arg.token.map_or(null(), CStr::as_ptr),
        flags: arg.flags as c_int,
        subargs: to_raw_args(arg.children, arrays),
        ..terminator
    };
    let array = args.iter().map(to_raw_arg).chain([terminator]).collect();
    arrays.push(array);
    arrays.last_mut().map_or(null_mut(), Vec::as_mut_ptr)
}
