//! The expiry that a command's arguments specify.

use super::token::{PackedToken, keywords, parse_integer};
use super::{Args, StringError};
use crate::types::Millis;

/// The unit of an expiry argument, and whether it is relative or absolute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryUnit {
    Ex,
    Px,
    ExAt,
    PxAt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryTime {
    Relative(Millis),
    Absolute(Millis),
}

/// An expiry option whose number has not been parsed yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryOption {
    Keep,
    Persist,
    /// The unit and the index of the number.
    Time(ExpiryUnit, usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// The write replaces the key and specifies no expiry, so any TTL is lost.
    Omitted,
    Keep,
    Persist,
    Expires(ExpiryTime),
}

impl Expiry {
    pub fn from_ttl(ttl: Millis) -> Self {
        Self::Expires(ExpiryTime::Relative(ttl))
    }
}

impl ExpiryUnit {
    pub fn from_token(token: PackedToken) -> Option<Self> {
        keywords!(EX PX EXAT PXAT);
        match token {
            EX => Some(Self::Ex),
            PX => Some(Self::Px),
            EXAT => Some(Self::ExAt),
            PXAT => Some(Self::PxAt),
            _ => None,
        }
    }

    /// The member of the `EXPIRE` family that takes this unit, as its errors name it.
    pub fn get_command_name(self) -> &'static str {
        match self {
            Self::Ex => "expire",
            Self::Px => "pexpire",
            Self::ExAt => "expireat",
            Self::PxAt => "pexpireat",
        }
    }

    /// `None` if the deadline would overflow 64 bits. Calls `now` only for a very large `amount`.
    #[inline]
    pub fn to_expiry_time(self, amount: i64, now: impl Fn() -> Millis) -> Option<ExpiryTime> {
        let millis = match self {
            Self::Ex | Self::ExAt => amount.checked_mul(1000)?,
            Self::Px | Self::PxAt => amount,
        };
        match self {
            Self::ExAt | Self::PxAt => Some(ExpiryTime::Absolute(millis)),
            _ if millis > Millis::MAX / 2 && millis.checked_add(now()).is_none() => None,
            _ => Some(ExpiryTime::Relative(millis)),
        }
    }
}

impl ExpiryTime {
    pub fn get_deadline(self, now: Millis) -> Millis {
        match self {
            Self::Relative(ttl) => now.saturating_add(ttl),
            Self::Absolute(deadline) => deadline,
        }
    }

    pub fn get_ttl(self, now: impl Fn() -> Millis) -> Millis {
        match self {
            Self::Relative(ttl) => ttl,
            Self::Absolute(deadline) => deadline.saturating_sub(now()),
        }
    }
}

impl ExpiryOption {
    /// Parses the number, which must be positive. The error names `command`.
    #[inline(always)]
    pub fn resolve<A: Args + ?Sized>(
        self,
        args: &A,
        command: &'static str,
        now: impl Fn() -> Millis,
    ) -> Result<Expiry, StringError> {
        match self {
            Self::Keep => Ok(Expiry::Keep),
            Self::Persist => Ok(Expiry::Persist),
            Self::Time(unit, index) => {
                let amount =
                    parse_integer(args.get_bytes(index)).ok_or(StringError::NotInteger("value"))?;
                let time = unit.to_expiry_time(amount, now).filter(|_| amount > 0);
                time.map(Expiry::Expires).ok_or(StringError::ExpireTime(command))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_must_fit_in_64_bits() {
        use {ExpiryTime::*, ExpiryUnit::*};
        let get_time = || 1_000;
        assert_eq!(Ex.to_expiry_time(2, get_time), Some(Relative(2_000)));
        assert_eq!(ExAt.to_expiry_time(i64::MAX / 1000 + 1, get_time), None);
        assert_eq!(Px.to_expiry_time(i64::MAX - 999, get_time), None);
        assert_eq!(Px.to_expiry_time(i64::MAX - 1000, get_time), Some(Relative(i64::MAX - 1000)));
        assert_eq!(PxAt.to_expiry_time(i64::MAX, get_time), Some(Absolute(i64::MAX)));
    }
}
