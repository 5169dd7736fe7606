//! Which of the server's commands write, and where their keys are, as `COMMAND` reports it. Unlike
//! the table of built-in commands, this covers other modules and newer servers.

use std::iter::StepBy;
use std::ops::Range;

use hashbrown::HashMap;

use crate::syntax::token::PackedToken;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyPositions {
    /// The command does not write, or names no key.
    None,
    /// A negative `last_index` counts from the end of the arguments, as in `COMMAND INFO`.
    Range { first_index: usize, last_index: isize, step: usize },
    /// Any argument may be a key.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// The server or safestr, whose commands raise known events.
    Server,
    OtherModule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CommandInfo {
    pub written_keys: KeyPositions,
    pub provider: Provider,
}

#[derive(Default)]
pub struct CommandTable(HashMap<PackedToken, CommandInfo>);

impl KeyPositions {
    #[inline]
    pub fn get_indexes(self, argument_count: usize) -> StepBy<Range<usize>> {
        match self {
            Self::None => (0..0).step_by(1),
            Self::Any => (1..argument_count).step_by(1),
            Self::Range { first_index, last_index, step } => {
                let end = usize::try_from(last_index)
                    .map_or((argument_count + 1).saturating_add_signed(last_index), |last_index| {
                        last_index + 1
                    });
                (first_index..end.min(argument_count)).step_by(step.max(1))
            }
        }
    }
}

impl CommandTable {
    /// Subcommands, and names that are equal in their first 16 bytes, share an entry. It describes
    /// all of their keys.
    pub fn insert(&mut self, name: &[u8], info: CommandInfo) {
        let entry = self.0.entry(PackedToken::new(name)).or_insert(info);
        entry.written_keys = match (entry.written_keys, info.written_keys) {
            (KeyPositions::None, keys) | (keys, KeyPositions::None) => keys,
            (old, new) if old == new => old,
            _ => KeyPositions::Any,
        };
    }

    /// A name that is not listed may be any command, so it counts as another module's write.
    #[inline]
    pub fn get_written_keys(&self, name: PackedToken) -> KeyPositions {
        self.0.get(&name).map_or(KeyPositions::Any, |info| info.written_keys)
    }

    /// As `get_written_keys`, for the commands of other modules only.
    pub fn get_module_keys(&self, name: PackedToken) -> KeyPositions {
        let is_builtin = self.0.get(&name).is_some_and(|info| info.provider == Provider::Server);
        if is_builtin { KeyPositions::None } else { self.get_written_keys(name) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_indexes_stay_within_the_arguments() {
        let get_indexes = |first_index, last_index, step, count| {
            KeyPositions::Range { first_index, last_index, step }
                .get_indexes(count)
                .collect::<Vec<_>>()
        };
        assert_eq!(get_indexes(1, 1, 1, 3), [1]);
        assert_eq!(get_indexes(1, -1, 2, 5), [1, 3]);
        assert_eq!(get_indexes(1, -2, 1, 4), [1, 2]);
        assert_eq!(get_indexes(2, 2, 1, 2), []);
        assert_eq!(get_indexes(1, -9, 1, 2), []);
    }
}
