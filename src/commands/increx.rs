//! `INCREX`: a counter with bounds and an expiry.
//!
//! The module computes the result, and stores it with built-in commands, so that the encoding and
//! the events are those of `INCRBY` or `INCRBYFLOAT`.

use safestr_core::syntax::counter::{self, BoundedIncrement, Increment, IncrementResult, Number};
use safestr_core::syntax::expiry::ExpiryTime;
use safestr_core::types::Millis;

use super::prelude::*;

pub struct IncrEx;

type Request = counter::IncrEx<LongDouble>;

const BYFLOAT: Arg = Arg::new_double(c"float").with_token(c"BYFLOAT");
const BYINT: Arg = Arg::new_integer(c"integer").with_token(c"BYINT");

impl Command for IncrEx {
    const SPEC: Spec = Spec {
        name: "increx",
        summary: c"Adds to a number within bounds, and sets its expiry. A missing key counts as 0.",
        arity: -2,
        flags: "write deny-oom fast",
        categories: c"write string fast",
        keys: KeySpec::First(KeyAccess::Update),
        args: &[
            Arg::KEY,
            Arg::new_one_of(c"increment", &[BYFLOAT, BYINT]).optional(),
            Arg::new_keyword(c"saturate", c"SATURATE").optional(),
            Arg::new_string(c"lowerbound").with_token(c"LBOUND").optional(),
            Arg::new_string(c"upperbound").with_token(c"UBOUND").optional(),
            Arg::new_one_of(c"expiration", &[EX, PX, EXAT, PXAT, PERSIST]).optional(),
            Arg::new_keyword(c"enx", c"ENX").optional(),
        ],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.check_acl(Self::SPEC.name, Builtin::IncrBy, &[args[1], static_str!(ctx, "1")])?;
        let request = Request::parse(args, get_time)?;
        check_write(ctx, &Write::with_expiry(Builtin::IncrEx, request.expiry), args)?;
        match request.increment {
            Increment::Integer(step) => try_increment_without_read(ctx, args[1], step, &request)
                .unwrap_or_else(|| increment_key(ctx, args[1], step, &request)),
            Increment::Float(step) => increment_key(ctx, args[1], step, &request),
        }
    }
}

/// How a type of number is stored and sent.
trait StoredNumber: Number {
    fn create_reply(pair: [Self; 2]) -> Reply;
    fn store_value(ctx: &mut Ctx, key: &Str, old: Self, delta: Self, new: Self) -> Result<()>;
}

fn increment_key<N: StoredNumber>(
    ctx: &mut Ctx,
    name: &Str,
    step: BoundedIncrement<N>,
    request: &Request,
) -> Result<Reply> {
    let (old_value, old_ttl) = match ctx.open_key(name, OpenMode::Write) {
        None => (N::zero(), None),
        Some(key) if !key.is_string() => return Err(StringError::WrongType.into()),
        Some(key) => (N::parse(key.read_value()?.as_ref(), "value")?, key.get_ttl()),
    };
    let old_value = old_value.require_finite("value")?;
    let IncrementResult::Applied { value, applied_increment } = step.apply_to(old_value)? else {
        return Ok(N::create_reply([old_value, N::zero()]));
    };

    let deadline = plan_deadline(request, || old_ttl.is_some());
    if deadline.flatten().is_some_and(|deadline| deadline <= get_time()) {
        ctx.open_key(name, OpenMode::Write).map_or(Ok(()), Key::delete)?
    } else {
        require_expiry_command(request)?;
        N::store_value(ctx, name, old_value, step.amount, value)?;
        deadline.map_or(Ok(()), |_| update_ttl(ctx, name, request))?;
    }
    Ok(N::create_reply([value, applied_increment]))
}

/// Without bounds or a past deadline, the old value matters only if `INCRBY` fails on it. This
/// avoids a `GET` where values cannot be read in place. Returns `None` if nothing has changed.
fn try_increment_without_read(
    ctx: &mut Ctx,
    name: &Str,
    step: BoundedIncrement<i64>,
    request: &Request,
) -> Option<Result<Reply>> {
    let is_past =
        matches!(request.expiry, Expiry::Expires(ExpiryTime::Absolute(time)) if time <= get_time());
    if ctx.has_direct_access() || step.is_bounded() || is_past {
        return None;
    }
    require_expiry_command(request).ok()?;
    let reply = call_incrby(ctx, name, step.amount).ok()?;
    let value = reply.as_view().as_integer().expect("INCRBY replies with an integer");
    Some(update_ttl(ctx, name, request).map(|()| i64::create_reply([value, step.amount])))
}

fn call_incrby(ctx: &mut Ctx, name: &Str, delta: i64) -> Result<CallReply> {
    let delta = if delta == 1 { shared_str!(ctx, "1") } else { OwnedStr::from_integer(delta) };
    ctx.call_replicated(Builtin::IncrBy, &[name, &delta])
}

fn update_ttl(ctx: &mut Ctx, name: &Str, request: &Request) -> Result<()> {
    if request.expiry == Expiry::Keep {
        return Ok(());
    }
    let key = ctx.open_key(name, OpenMode::WriteNoTouch).ok_or(Error::KeyNotServed)?;
    let deadline = plan_deadline(request, || key.get_ttl().is_some());
    deadline.map_or(Ok(()), |deadline| key.set_deadline(deadline, NotificationScope::All))
}

/// `None` if the key's TTL is unchanged, and `Some(None)` if it is removed.
fn plan_deadline(request: &Request, has_ttl: impl Fn() -> bool) -> Option<Option<Millis>> {
    match request.expiry {
        Expiry::Expires(_) if request.keeps_existing_ttl && has_ttl() => None,
        Expiry::Expires(time) => Some(Some(time.get_deadline(get_time()))),
        Expiry::Persist if has_ttl() => Some(None),
        _ => None,
    }
}

/// Checked first, because nothing may fail after the value is written.
fn require_expiry_command(request: &Request) -> Result<()> {
    match request.expiry {
        Expiry::Expires(_) => SERVER.require_command(Builtin::PExpireAt),
        Expiry::Persist => SERVER.require_command(Builtin::Persist),
        _ => Ok(()),
    }
}

impl StoredNumber for i64 {
    fn create_reply(pair: [Self; 2]) -> Reply {
        Reply::IntegerPair(pair)
    }

    fn store_value(ctx: &mut Ctx, key: &Str, old: Self, _: Self, new: Self) -> Result<()> {
        call_incrby(ctx, key, new - old).map(drop)
    }
}

impl StoredNumber for LongDouble {
    fn create_reply(pair: [Self; 2]) -> Reply {
        Reply::Array(pair.map(Reply::Float).into())
    }

    fn store_value(ctx: &mut Ctx, key: &Str, old: Self, delta: Self, new: Self) -> Result<()> {
        let mut deltas = [Some(delta), new.checked_sub(old)].into_iter().flatten();
        if let Some(delta) = deltas.find(|&delta| old.checked_add(delta) == Some(new)) {
            let delta = OwnedStr::new(&delta.to_hex());
            return ctx.call_replicated(Builtin::IncrByFloat, &[key, &delta]).map(drop);
        }
        // Because of rounding, no increment ends exactly on this bound.
        let value = OwnedStr::new(&new.to_decimal());
        ctx.call_replicated(Builtin::Set, &[key, &value, &OwnedStr::new(b"KEEPTTL")]).map(drop)
    }
}
