//! C's `long double`, through the functions of `long_double.c`.

use std::cmp::Ordering;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

use safestr_core::syntax::StringError;
use safestr_core::syntax::counter::Number;

use crate::error::Result;
use crate::host::{Ctx, find_api};

/// The server's limit on the length of a number's text, including its NUL.
const MAX_TEXT_LEN: usize = 5 * 1024;
/// A 128-bit number has 29 hex digits, and an exponent of up to 5 digits.
const MAX_HEX_LEN: usize = 48;

/// Never NaN. All bits clear is zero in every `long double` format.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct LongDouble([u8; 16]);

type Float = LongDouble;

unsafe extern "C" {
    fn safestr_ld_parse(text: *const c_char, output: &mut Float) -> c_int;
    safe fn safestr_ld_add(lhs: &Float, sign: c_int, rhs: &Float, output: &mut Float) -> c_int;
    safe fn safestr_ld_compare(lhs: &Float, rhs: &Float) -> c_int;
    safe fn safestr_ld_get_limit(sign: c_int, output: &mut Float);
    safe fn safestr_ld_split(value: &Float, output: &mut [u64; 2]) -> c_int;
    fn safestr_ld_format(
        value: &Float,
        format: *const c_char,
        output: *mut u8,
        size: usize,
    ) -> c_int;
    fn safestr_ld_send_reply(value: &Float, reply: *const c_void, ctx: *mut c_void);
}

impl LongDouble {
    /// The text that the server would store: 17 decimals, without trailing zeros.
    pub fn to_decimal(self) -> Vec<u8> {
        let format_with_printf = || self.format_text::<MAX_TEXT_LEN>(c"%.17Lf");
        let mut text = self.format_fixed_point().unwrap_or_else(format_with_printf);
        let last_index = text.iter().rposition(|&byte| byte != b'0').expect("the text has a point");
        text.truncate(last_index + usize::from(text[last_index] != b'.'));
        if text == b"-0" { b"0".into() } else { text }
    }

    /// As `%.17Lf`, but much faster, if the number fits 64 bits on each side of the point.
    fn format_fixed_point(self) -> Option<Vec<u8>> {
        const FRACTION_SCALE: u128 = 10u128.pow(17);
        let (sign, parts) = self.split_fixed_point()?;
        let [integer, fraction] = parts.map(u128::from);
        // Rounds half to even, as `printf` does.
        let rounding_parity_bit = (fraction * FRACTION_SCALE) >> 64 & 1;
        let decimals = (fraction * FRACTION_SCALE + (1 << 63) - 1 + rounding_parity_bit) >> 64;
        let (carry, decimals) = if decimals == FRACTION_SCALE { (1, 0) } else { (0, decimals) };
        let [mut integer_buffer, mut decimal_buffer] = [itoa::Buffer::new(); 2];
        // Adding `FRACTION_SCALE` pads the decimals with zeros.
        let decimals = &decimal_buffer.format((FRACTION_SCALE + decimals) as u64)[1..];
        Some([sign, integer_buffer.format(integer as u64 + carry), ".", decimals].concat().into())
    }

    /// Text that parses back to exactly this number.
    pub fn to_hex(self) -> Vec<u8> {
        match self.split_fixed_point() {
            Some((sign, [integer, fraction])) => {
                format!("{sign}0x{integer:x}.{fraction:016x}").into()
            }
            None => self.format_text::<MAX_HEX_LEN>(c"%La"),
        }
    }

    /// The sign, and the 64 bits on each side of the point. `None` if they are not the whole number.
    fn split_fixed_point(self) -> Option<(&'static str, [u64; 2])> {
        let (sign, mut parts) = (if self < Self::zero() { "-" } else { "" }, [0; 2]);
        (safestr_ld_split(&self, &mut parts) != 0).then_some((sign, parts))
    }

    fn format_text<const BUFFER_SIZE: usize>(self, format: &CStr) -> Vec<u8> {
        let (mut text, format) = ([0; BUFFER_SIZE], format.as_ptr());
        // SAFETY: both formats take one long double, and the output is bounded by its size.
        let len = unsafe { safestr_ld_format(&self, format, text.as_mut_ptr(), BUFFER_SIZE) };
        text[..len as usize].into()
    }

    fn add_signed(self, sign: c_int, other: Self) -> Option<Self> {
        let mut sum = Self::zero();
        (safestr_ld_add(&self, sign, &other, &mut sum) != 0).then_some(sum)
    }

    pub(super) fn send_reply(&self, ctx: &Ctx) {
        let reply = find_api(c"RedisModule_ReplyWithLongDouble").expect("Redis 6.0 added it");
        // SAFETY: this is the signature that the C code expects. Rust cannot call the function.
        unsafe { safestr_ld_send_reply(self, reply, ctx.as_raw().cast()) }
    }
}

impl PartialEq for LongDouble {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

impl PartialOrd for LongDouble {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(safestr_ld_compare(self, other).cmp(&0))
    }
}

impl Number for LongDouble {
    const OVERFLOW: &'static str = "be Infinity";

    fn zero() -> Self {
        Self::default()
    }

    fn get_limits() -> (Self, Self) {
        let (mut min, mut max) = Default::default();
        safestr_ld_get_limit(-1, &mut min);
        safestr_ld_get_limit(1, &mut max);
        (min, max)
    }

    fn parse(text: &[u8], subject: &'static str) -> Result<Self, StringError> {
        let error = StringError::NotFloat(subject);
        // `strtold` would skip leading whitespace, which the server refuses.
        if text.len() >= MAX_TEXT_LEN || !text.first().is_some_and(u8::is_ascii_graphic) {
            return Err(error);
        }
        let text = CString::new(text).map_err(|_| error)?;
        let mut number = Self::zero();
        // SAFETY: the text ends in a NUL.
        let is_valid = unsafe { safestr_ld_parse(text.as_ptr(), &mut number) } != 0;
        is_valid.then_some(number).ok_or(error)
    }

    fn checked_add(self, other: Self) -> Option<Self> {
        self.add_signed(1, other)
    }

    fn checked_sub(self, other: Self) -> Option<Self> {
        self.add_signed(-1, other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_point_formatting_is_exact() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut compared_count = 0;
        for _ in 0..50_000 {
            // Short mantissas give ties, and those of all ones give carries.
            let bits = *rng.clone().choice(&[rng.u64(1..), u64::MAX]).unwrap();
            let mantissa = (bits >> rng.u32(..64)).max(1);
            let sign = if rng.bool() { "-" } else { "" };
            let text = format!("{sign}0x{mantissa:x}p-{}", rng.u32(..70));
            let number = LongDouble::parse(text.as_bytes(), "value").unwrap();
            assert!(LongDouble::parse(&number.to_hex(), "value") == Ok(number), "{text}");
            if let Some(actual) = number.format_fixed_point() {
                assert_eq!(actual, number.format_text::<MAX_TEXT_LEN>(c"%.17Lf"), "{text}");
                compared_count += 1;
            }
        }
        assert!(compared_count > 40_000, "{compared_count}");
    }

    #[test]
    fn parsing_and_formatting_match_the_server() {
        let parse_number = |text: &str| LongDouble::parse(text.as_bytes(), "value");
        let add_numbers =
            |lhs, rhs| parse_number(lhs).unwrap().checked_add(parse_number(rhs).unwrap());
        let format_sum = |lhs, rhs| {
            add_numbers(lhs, rhs).map(|sum| String::from_utf8(sum.to_decimal()).unwrap())
        };
        assert_eq!(format_sum("5.1", "0.2").as_deref(), Some("5.3"));
        assert_eq!(format_sum("1e2", "0x10").as_deref(), Some("116"));
        assert_eq!(format_sum("-1e-30", "0").as_deref(), Some("0"));
        assert_eq!(format_sum("1e4932", "1e4932"), None);
        for invalid_text in ["", " 1", "1 ", "nan", "1e5000", "1\0"] {
            assert!(parse_number(invalid_text).is_err(), "{invalid_text:?}");
        }
    }
}
