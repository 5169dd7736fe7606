//! The `EXPIRE` family of Redis 7.0, with its conditions.

use super::expiry::{ExpiryTime, ExpiryUnit};
use super::token::{PackedToken, keywords, parse_integer};
use super::{Args, StringError};
use crate::types::Millis;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expire {
    pub time: ExpiryTime,
    /// `NX` requires a key without a TTL, and `XX` a key with one.
    requires_ttl: Option<bool>,
    /// `GT` requires a later deadline than the key's, and `LT` an earlier one.
    requires_later_deadline: Option<bool>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExpireError {
    #[error(transparent)]
    String(#[from] StringError),
    #[error("ERR Unsupported option {0}")]
    Option(String),
    #[error("ERR NX and XX, GT or LT options at the same time are not compatible")]
    NxAndOther,
    #[error("ERR GT and LT options at the same time are not compatible")]
    GtAndLt,
}

impl Expire {
    /// `args` has at least a key and a time.
    #[inline]
    pub fn parse<A: Args + ?Sized>(
        args: &A,
        unit: ExpiryUnit,
        now: impl Fn() -> Millis,
    ) -> Result<Self, ExpireError> {
        keywords!(NX XX GT LT);
        let [mut nx, mut xx, mut gt, mut lt] = [false; 4];
        for option in (3..args.len()).map(|index| args.get_bytes(index)) {
            match PackedToken::from_option(option) {
                NX => nx = true,
                XX => xx = true,
                GT => gt = true,
                LT => lt = true,
                _ => {
                    let text = option.split(|&byte| byte == 0).next().unwrap_or_default();
                    return Err(ExpireError::Option(String::from_utf8_lossy(text).into()));
                }
            }
        }
        if nx && (xx || gt || lt) {
            return Err(ExpireError::NxAndOther);
        }
        if gt && lt {
            return Err(ExpireError::GtAndLt);
        }
        let amount = parse_integer(args.get_bytes(2)).ok_or(StringError::NotInteger("value"))?;
        let overflow_error = StringError::ExpireTime(unit.get_command_name());
        let time = unit.to_expiry_time(amount, now).ok_or(overflow_error)?;
        let (requires_ttl, requires_later_deadline) =
            ((nx || xx).then_some(xx), (gt || lt).then_some(gt));
        Ok(Self { time, requires_ttl, requires_later_deadline })
    }

    /// Whether a key gets `new_deadline`. No TTL counts as the latest deadline. `get_deadline` is
    /// slow on the servers that need this, so it is called only for `GT` and `LT`.
    pub fn is_condition_met(
        &self,
        has_ttl: bool,
        get_deadline: impl Fn() -> Option<Millis>,
        new_deadline: Millis,
    ) -> bool {
        self.requires_ttl.is_none_or(|is_ttl_required| is_ttl_required == has_ttl)
            && self.requires_later_deadline.is_none_or(|requires_later_time| match get_deadline() {
                Some(old_deadline) => {
                    new_deadline != old_deadline
                        && (new_deadline > old_deadline) == requires_later_time
                }
                None => !requires_later_time,
            })
    }
}
