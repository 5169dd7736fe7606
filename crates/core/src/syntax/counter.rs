//! The options of `INCREX`, and its bounded increment for integers and floats.

use super::expiry::{Expiry, ExpiryOption, ExpiryUnit};
use super::token::{PackedToken, keywords, parse_integer};
use super::{Args, StringError};
use crate::types::Millis;

/// The arithmetic of a counter: `i64`, or the C `long double` that the server uses.
pub trait Number: Copy + PartialOrd {
    /// The end of the error "applied increment would …", for a difference that does not fit.
    const OVERFLOW: &'static str;

    fn zero() -> Self;
    /// The lowest and the highest finite value.
    fn get_limits() -> (Self, Self);
    /// `argument_name` identifies `text` in the error.
    fn parse(text: &[u8], argument_name: &'static str) -> Result<Self, StringError>;
    fn checked_add(self, other: Self) -> Option<Self>;
    fn checked_sub(self, other: Self) -> Option<Self>;

    fn require_finite(self, argument_name: &'static str) -> Result<Self, StringError> {
        let (min, max) = Self::get_limits();
        (min..=max).contains(&self).then_some(self).ok_or(StringError::Infinite(argument_name))
    }
}

impl Number for i64 {
    const OVERFLOW: &'static str = "overflow";

    fn zero() -> Self {
        0
    }

    fn get_limits() -> (Self, Self) {
        (Self::MIN, Self::MAX)
    }

    fn parse(text: &[u8], argument_name: &'static str) -> Result<Self, StringError> {
        parse_integer(text).ok_or(StringError::NotInteger(argument_name))
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        self.checked_add(other)
    }

    fn checked_sub(self, other: Self) -> Option<Self> {
        self.checked_sub(other)
    }
}

/// The handling of a result that is out of bounds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum OverflowMode {
    #[default]
    Skip,
    Saturate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BoundedIncrement<N> {
    pub amount: N,
    lower_bound: N,
    upper_bound: N,
    overflow: OverflowMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum IncrementResult<N> {
    OutOfBounds,
    Applied { value: N, applied_increment: N },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Increment<F> {
    Integer(BoundedIncrement<i64>),
    Float(BoundedIncrement<F>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IncrEx<F> {
    pub increment: Increment<F>,
    pub expiry: Expiry,
    /// `ENX`: a key that has a TTL keeps it.
    pub keeps_existing_ttl: bool,
}

/// The unparsed bounds. Their numeric type is known only after every option is read.
#[derive(Clone, Copy, Default)]
struct Bounds<'a> {
    lower_bound: Option<&'a [u8]>,
    upper_bound: Option<&'a [u8]>,
    overflow: OverflowMode,
}

impl<N: Number> BoundedIncrement<N> {
    fn new(amount: N, bounds: Bounds) -> Result<Self, StringError> {
        let (min, max) = N::get_limits();
        let lower_bound = bounds.lower_bound.map_or(Ok(min), |text| N::parse(text, "LBOUND"))?;
        let upper_bound = bounds.upper_bound.map_or(Ok(max), |text| N::parse(text, "UBOUND"))?;
        if lower_bound > upper_bound {
            Err(StringError::InvertedBounds)
        } else {
            Ok(Self { amount, lower_bound, upper_bound, overflow: bounds.overflow })
        }
    }

    pub fn is_bounded(&self) -> bool {
        (self.lower_bound, self.upper_bound) != N::get_limits()
    }

    pub fn apply_to(&self, current_value: N) -> Result<IncrementResult<N>, StringError> {
        let value = match current_value.checked_add(self.amount) {
            Some(sum) if self.lower_bound <= sum && sum <= self.upper_bound => sum,
            _ if self.overflow == OverflowMode::Skip => return Ok(IncrementResult::OutOfBounds),
            Some(sum) if sum > self.upper_bound => self.upper_bound,
            None if self.amount >= N::zero() => self.upper_bound,
            _ => self.lower_bound,
        };
        let applied_increment =
            value.checked_sub(current_value).ok_or(StringError::AppliedIncrement(N::OVERFLOW))?;
        Ok(IncrementResult::Applied { value, applied_increment })
    }
}

impl<F: Number> IncrEx<F> {
    /// Unlike `SET`, `INCREX` takes no option twice.
    #[inline]
    pub fn parse<A: Args + ?Sized>(
        args: &A,
        now: impl Fn() -> Millis,
    ) -> Result<Self, StringError> {
        use OverflowMode::*;
        keywords!(BYINT BYFLOAT LBOUND UBOUND SATURATE ENX PERSIST);

        let (mut integer_amount, mut float_amount) = (None, None);
        let mut bounds = Bounds::default();

        let mut expiry = None;
        let mut keeps_existing_ttl = false;
        let mut indexes = 2..args.len();
        while let Some(index) = indexes.next() {
            let mut next_operand =
                || indexes.next().map(|index| args.get_bytes(index)).ok_or(StringError::Syntax);
            let lacks_increment = integer_amount.is_none() && float_amount.is_none();
            match PackedToken::from_option(args.get_bytes(index)) {
                BYINT if lacks_increment => {
                    integer_amount = Some(i64::parse(next_operand()?, "Increment")?)
                }
                BYFLOAT if lacks_increment => {
                    let amount = F::parse(next_operand()?, "Increment")?;
                    float_amount = Some(amount.require_finite("BYFLOAT increment")?);
                }
                LBOUND if bounds.lower_bound.is_none() => {
                    bounds.lower_bound = Some(next_operand()?)
                }
                UBOUND if bounds.upper_bound.is_none() => {
                    bounds.upper_bound = Some(next_operand()?)
                }
                SATURATE if bounds.overflow == Skip => bounds.overflow = Saturate,
                ENX if !keeps_existing_ttl && expiry != Some(ExpiryOption::Persist) => {
                    keeps_existing_ttl = true
                }
                PERSIST if !keeps_existing_ttl && expiry.is_none() => {
                    expiry = Some(ExpiryOption::Persist)
                }
                token => match (ExpiryUnit::from_token(token), expiry) {
                    (Some(unit), None) if next_operand().is_ok() => {
                        expiry = Some(ExpiryOption::Time(unit, index + 1))
                    }
                    _ => return Err(StringError::Syntax),
                },
            }
        }

        let increment = match float_amount {
            Some(amount) => Increment::Float(BoundedIncrement::new(amount, bounds)?),
            None => Increment::Integer(BoundedIncrement::new(integer_amount.unwrap_or(1), bounds)?),
        };
        if keeps_existing_ttl && expiry.is_none() {
            return Err(StringError::EnxWithoutExpiry);
        }
        let expiry = expiry.unwrap_or(ExpiryOption::Keep).resolve(args, "increx", now)?;
        Ok(Self { increment, expiry, keeps_existing_ttl })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::syntax::split_arguments;

    fn apply_increx(
        options: &str,
        current_value: i64,
    ) -> Result<IncrementResult<i64>, StringError> {
        let line = format!("increx k {options}");
        let request = IncrEx::<i64>::parse(split_arguments(&line).as_slice(), || 0)?;
        let (Increment::Integer(increment) | Increment::Float(increment)) = request.increment;
        increment.apply_to(current_value)
    }

    #[test]
    fn skips_or_saturates_at_a_bound() {
        let create_result =
            |value, delta| Ok(IncrementResult::Applied { value, applied_increment: delta });
        assert_eq!(apply_increx("ubound 5", 4), create_result(5, 1));
        assert_eq!(apply_increx("ubound 5", 5), Ok(IncrementResult::OutOfBounds));
        assert_eq!(apply_increx("byint -1 ubound 5 saturate", 100), create_result(5, -95));
        assert_eq!(apply_increx("byint 9 saturate", i64::MAX - 1), create_result(i64::MAX, 1));
        let overflow_error = StringError::AppliedIncrement("overflow");
        assert_eq!(apply_increx("lbound 1 saturate", i64::MIN), Err(overflow_error));
    }
}
