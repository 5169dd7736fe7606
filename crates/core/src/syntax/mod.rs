//! The grammar and arithmetic of the string commands. This module uses no server.
//!
//! Redis 8.8 is the reference, including the text and the precedence of errors.

pub mod builtin;
pub mod condition;
pub mod counter;
pub mod expire;
pub mod expiry;
pub mod options;
pub mod token;
pub mod write;

/// A command's arguments; index 0 is its name.
#[allow(clippy::len_without_is_empty, reason = "a command always has a name")]
pub trait Args {
    fn len(&self) -> usize;
    /// Panics if `index` is not below `len`.
    fn get_bytes(&self, index: usize) -> &[u8];
}

impl<T: AsRef<[u8]>> Args for [T] {
    fn len(&self) -> usize {
        <[T]>::len(self)
    }

    fn get_bytes(&self, index: usize) -> &[u8] {
        self[index].as_ref()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StringError {
    #[error("ERR syntax error")]
    Syntax,
    #[error("ERR wrong number of arguments for '{0}' command")]
    Arity(&'static str),
    #[error("WRONGTYPE Operation against a key holding the wrong kind of value")]
    WrongType,
    #[error("ERR {0} is not an integer or out of range")]
    NotInteger(&'static str),
    #[error("ERR {0} is not a valid float")]
    NotFloat(&'static str),
    #[error("ERR invalid expire time in '{0}' command")]
    ExpireTime(&'static str),
    #[error("ERR must be exactly 16 hexadecimal characters")]
    DigestLength,
    #[error("ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE")]
    UnknownCondition,
    #[error("ERR Key should be of string type if conditions are specified")]
    ConditionOnOtherType,
    #[error("ERR invalid numkeys value")]
    NumKeys,
    #[error("ERR wrong number of key-value pairs")]
    PairCount,
    #[error("ERR {0} cannot be Infinity")]
    Infinite(&'static str),
    #[error("ERR LBOUND can't be greater than UBOUND")]
    InvertedBounds,
    #[error("ERR ENX flag requires an expiration")]
    EnxWithoutExpiry,
    #[error("ERR applied increment would {0}")]
    AppliedIncrement(&'static str),
}

#[cfg(test)]
pub(crate) fn split_arguments(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}
