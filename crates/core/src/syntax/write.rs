//! Parses the TTL-related arguments of a built-in command, before it runs.

use std::iter::StepBy;
use std::ops::Range;

use super::Args;
use super::builtin::{Builtin, Layout};
use super::condition::Condition;
use super::counter::{IncrEx, Number};
use super::expire::Expire;
use super::expiry::{Expiry, ExpiryOption, ExpiryUnit};
use super::options::{Grammar, Options, find_msetex_pairs};
use super::token::parse_integer;
use crate::types::Millis;

/// A write's effect on a key that is not a string.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Replaces it with a string.
    Overwrite,
    /// Fails on it.
    OnlyStrings,
    /// Changes its TTL alone.
    AnyType,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Write {
    pub command: Builtin,
    /// Every second index of this range is that of a key.
    pub key_range: Range<usize>,
    pub options: Options,
    pub expiry: Expiry,
}

impl Write {
    /// `None` if the command has no TTL arguments, or is malformed and gets the server's own error.
    #[inline]
    pub fn parse<F: Number, A: Args + ?Sized>(
        command: Builtin,
        args: &A,
        now: impl Fn() -> Millis + Copy,
    ) -> Option<Self> {
        let without_options = |key_range, expiry| {
            let is_nx = matches!(command, Builtin::SetNx | Builtin::MSetNx);
            let condition = is_nx.then_some(Condition::Missing);
            let options = Options { condition, get: command == Builtin::GetSet, expiry: None };
            Some(Self { command, key_range, options, expiry })
        };
        let (key_range, options_index, grammar) = match (command.get_layout()?, args.len()) {
            (Layout::Set, 3..) => (1..2, 3, Grammar::Set),
            (Layout::GetEx, 2..) => (1..2, 2, Grammar::GetEx),
            (Layout::MSetEx, 4..) => {
                let pairs = find_msetex_pairs(args).ok()?;
                (pairs.clone(), pairs.end, Grammar::MSetEx)
            }
            (Layout::Pair, 3) => return without_options(1..2, Expiry::Omitted),
            (Layout::Pairs, len @ 3..) if len % 2 == 1 => {
                return without_options(1..len, Expiry::Omitted);
            }
            (Layout::Persist, 2) => return without_options(1..2, Expiry::Persist),
            (Layout::SetEx(unit), 4) => {
                let expiry = ExpiryOption::Time(unit, 2).resolve(args, "", now).ok()?;
                return without_options(1..2, expiry);
            }
            (Layout::IncrEx, 2..) => {
                return without_options(1..2, IncrEx::<F>::parse(args, now).ok()?.expiry);
            }
            (Layout::Expire(unit), 3..) => {
                let time = Expire::parse(args, unit, now).ok()?.time;
                return without_options(1..2, Expiry::Expires(time));
            }
            _ => return None,
        };
        let options = Options::parse(args, options_index, grammar).ok()?;
        let expiry = match options.resolve_expiry(args, "", now).ok()? {
            Expiry::Omitted if grammar == Grammar::GetEx => Expiry::Keep,
            expiry => expiry,
        };
        Some(Self { command, key_range, options, expiry })
    }

    /// A fast path for `SET key value EX|PX n`, by far the most common write. If it returns `Some`,
    /// `parse` returns the same value.
    #[inline(always)]
    pub fn parse_timed_set<A: Args + ?Sized>(args: &A) -> Option<Self> {
        let unit = match (args.len() == 5).then(|| args.get_bytes(3))? {
            [b'E' | b'e', b'X' | b'x'] => ExpiryUnit::Ex,
            [b'P' | b'p', b'X' | b'x'] => ExpiryUnit::Px,
            _ => return None,
        };
        let amount =
            parse_integer(args.get_bytes(4)).filter(|amount| (1..1 << 40).contains(amount))?;
        let options = Options { expiry: Some(ExpiryOption::Time(unit, 4)), ..Options::default() };
        let expiry = Expiry::Expires(unit.to_expiry_time(amount, || 0)?);
        Some(Self { options, ..Self::with_expiry(Builtin::Set, expiry) })
    }

    /// A write of the key at index 1, with no options but its expiry.
    pub fn with_expiry(command: Builtin, expiry: Expiry) -> Self {
        Self { command, key_range: 1..2, options: Options::default(), expiry }
    }

    /// The indexes of the keys.
    pub fn get_key_indexes(&self) -> StepBy<Range<usize>> {
        self.key_range.clone().step_by(2)
    }

    /// Whether it can change a TTL with no event of the key's type.
    pub fn may_raise_only_generic_events(&self) -> bool {
        matches!(
            self.command.get_layout(),
            Some(Layout::Expire(_) | Layout::Persist | Layout::GetEx)
        ) && self.expiry != Expiry::Keep
    }

    #[inline]
    pub fn get_target(&self) -> Target {
        match self.command.get_layout() {
            Some(Layout::Expire(_) | Layout::Persist) => Target::AnyType,
            Some(Layout::GetEx | Layout::IncrEx) => Target::OnlyStrings,
            _ if self.options.reads_value() => Target::OnlyStrings,
            _ => Target::Overwrite,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::syntax::split_arguments;
    use crate::syntax::token::PackedToken;

    fn parse_line(line: &str) -> Option<(Vec<usize>, Expiry)> {
        let args = split_arguments(line);
        let command = Builtin::from_token(PackedToken::new(args[0].as_bytes()))?;
        let write = Write::parse::<i64, _>(command, args.as_slice(), || 0)?;
        Some((write.get_key_indexes().collect(), write.expiry))
    }

    #[test]
    fn finds_the_keys_and_the_expiry() {
        assert_eq!(parse_line("mset a 1 b 2"), Some((vec![1, 3], Expiry::Omitted)));
        assert_eq!(parse_line("MSETEX 2 a 1 b 2 px 7"), Some((vec![2, 4], Expiry::from_ttl(7))));
        assert_eq!(parse_line("expire a -1 xx lt"), Some((vec![1], Expiry::from_ttl(-1000))));
        assert_eq!(parse_line("getex a"), Some((vec![1], Expiry::Keep)));
    }

    #[test]
    fn the_set_fast_path_matches_the_general_parser() {
        let mut fast_path_count = 0;
        for option in ["EX", "ex", "Px", "pX", "EXAT", "NX", "E", "EY", "IFEQ", "EX\0"] {
            for time in ["1", "5000", "0", "-1", "01", "x", "1099511627775", "9223372036854775"] {
                let args = ["SET", "k", "v", option, time];
                if let Some(write) = Write::parse_timed_set(&args[..]) {
                    assert_eq!(Some(write), Write::parse::<i64, _>(Builtin::Set, &args[..], || 9));
                    fast_path_count += 1;
                }
            }
        }
        assert_eq!(fast_path_count, 4 * 3);
        assert_eq!(Write::parse_timed_set(&["SET", "k", "v", "EX", "1", "IFNE", "x"][..]), None);
    }

    #[test]
    fn malformed_commands_are_not_parsed() {
        for line in ["set a", "set a b ex 0", "mset a 1 b", "setex a x b", "expire a 1 nx gt"] {
            assert_eq!(parse_line(line), None, "{line}");
        }
    }
}
