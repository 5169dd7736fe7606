//! The option parser that `SET`, `SAFE.SET`, `GETEX` and `MSETEX` share.

use std::ops::Range;

use super::condition::{Comparison, Condition};
use super::expiry::{Expiry, ExpiryOption, ExpiryUnit};
use super::token::{PackedToken, keywords, parse_integer};
use super::{Args, StringError};
use crate::types::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grammar {
    Set,
    SafeSet,
    GetEx,
    MSetEx,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub condition: Option<Condition>,
    pub expiry: Option<ExpiryOption>,
    pub get: bool,
}

impl Options {
    /// Parses `args[start_index..]`. An option may be repeated, and then its last operand counts.
    #[inline(always)]
    pub fn parse<A: Args + ?Sized>(
        args: &A,
        start_index: usize,
        grammar: Grammar,
    ) -> Result<Self, StringError> {
        use {ExpiryOption::*, Grammar::*};
        keywords!(NX XX GET KEEPTTL PERSIST);

        let mut options = Self::default();
        let mut indexes = start_index..args.len();
        while let Some(index) = indexes.next() {
            let mut next_operand = || indexes.next().ok_or(StringError::Syntax);
            match (PackedToken::from_option(args.get_bytes(index)), grammar) {
                (NX, Set | SafeSet | MSetEx) => options.set_condition(Condition::Missing)?,
                (XX, Set | SafeSet | MSetEx) => options.set_condition(Condition::Exists)?,
                (GET, Set | SafeSet) => options.get = true,
                (KEEPTTL, Set | SafeSet | MSetEx) => options.set_expiry(Keep)?,
                (PERSIST, GetEx | SafeSet) => options.set_expiry(Persist)?,
                (token, _) => {
                    match (ExpiryUnit::from_token(token), Comparison::from_token(token)) {
                        (Some(unit), _) => options.set_expiry(Time(unit, next_operand()?))?,
                        (_, Some(comparison)) if matches!(grammar, Set | SafeSet) => {
                            options.set_condition(Condition::Value(comparison, next_operand()?))?
                        }
                        _ => return Err(StringError::Syntax),
                    }
                }
            }
        }
        Ok(options)
    }

    pub fn reads_value(&self) -> bool {
        self.get || matches!(self.condition, Some(Condition::Value(..)))
    }

    /// The expiry of a command that replaces its key.
    #[inline(always)]
    pub fn resolve_expiry<A: Args + ?Sized>(
        &self,
        args: &A,
        command: &'static str,
        now: impl Fn() -> Millis,
    ) -> Result<Expiry, StringError> {
        let Some(option) = self.expiry else { return Ok(Expiry::Omitted) };
        option.resolve(args, command, now)
    }

    fn set_condition(&mut self, new: Condition) -> Result<(), StringError> {
        match (self.condition.replace(new), new) {
            (Some(Condition::Value(old, _)), Condition::Value(new, _)) if old == new => Ok(()),
            (Some(old), _) if old != new => Err(StringError::Syntax),
            _ => Ok(()),
        }
    }

    fn set_expiry(&mut self, new: ExpiryOption) -> Result<(), StringError> {
        match (self.expiry.replace(new), new) {
            (Some(ExpiryOption::Time(old, _)), ExpiryOption::Time(new, _)) if old == new => Ok(()),
            (Some(old), _) if old != new => Err(StringError::Syntax),
            _ => Ok(()),
        }
    }
}

/// The argument indexes of the key-value pairs of `MSETEX`.
pub fn find_msetex_pairs<A: Args + ?Sized>(args: &A) -> Result<Range<usize>, StringError> {
    let numkeys = (args.len() > 1).then(|| parse_integer(args.get_bytes(1))).flatten();
    let numkeys = numkeys.filter(|count| (1..=i32::MAX.into()).contains(count));
    let end = 2 + 2 * numkeys.ok_or(StringError::NumKeys)? as usize;
    if end > args.len() { Err(StringError::PairCount) } else { Ok(2..end) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::split_arguments;

    fn parse_line(line: &str, grammar: Grammar) -> Result<Options, StringError> {
        Options::parse(split_arguments(line).as_slice(), 0, grammar)
    }

    #[test]
    fn accepts_any_order_and_uses_the_last_repeated_operand() {
        let expected = Options {
            condition: Some(Condition::Value(Comparison::Equal, 6)),
            expiry: Some(ExpiryOption::Time(ExpiryUnit::Px, 4)),
            get: true,
        };
        assert_eq!(parse_line("ifeq get Get pX 5 IFEQ nx", Grammar::Set), Ok(expected));
    }

    #[test]
    fn refuses_conflicts_in_either_order() {
        for line in ["nx ifeq a", "ifeq a nx", "ifeq a ifne a", "ex 1 px 1", "keepttl ex 1", "ex"] {
            assert_eq!(parse_line(line, Grammar::Set), Err(StringError::Syntax), "{line}");
        }
    }

    #[test]
    fn each_command_has_its_own_options() {
        assert!(parse_line("persist", Grammar::SafeSet).is_ok());
        assert!(parse_line("persist", Grammar::Set).is_err());
        assert!(parse_line("ifeq a", Grammar::MSetEx).is_err());
        assert!(parse_line("nx", Grammar::GetEx).is_err());
    }
}
