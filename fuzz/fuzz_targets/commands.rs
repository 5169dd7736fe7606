//! Any arguments parse without a panic, and every key index is within the arguments.
#![no_main]

use safestr_core::syntax::builtin::Builtin;
use safestr_core::syntax::counter::{IncrEx, Increment};
use safestr_core::syntax::options::{Grammar, Options};
use safestr_core::syntax::token::{PackedToken, parse_integer};
use safestr_core::syntax::write::Write;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let args: Vec<_> = input.split(|&byte| byte == b' ').collect();
    let (args, now) = (args.as_slice(), || 1_800_000_000_000);

    let command = Builtin::from_token(PackedToken::new(args[0]));
    if let Some(write) = command.and_then(|command| Write::parse::<i64, _>(command, args, now)) {
        assert!(write.get_key_indexes().all(|index| index > 0 && index < args.len()));
    }
    if let Ok(options) = Options::parse(args, 3, Grammar::SafeSet) {
        _ = options.resolve_expiry(args, "safe.set", now);
    }
    if let Ok(IncrEx { increment: Increment::Integer(increment), .. }) =
        IncrEx::<i64>::parse(args, now)
    {
        _ = increment.apply_to(parse_integer(args[0]).unwrap_or(i64::MAX));
    }
    let canonical = str::from_utf8(args[0]).ok().and_then(|text| text.parse::<i64>().ok());
    assert_eq!(
        parse_integer(args[0]),
        canonical.filter(|number| number.to_string().as_bytes() == args[0])
    );
});
