//! Keywords and integers, parsed as the server parses them.

/// A short token in lower case, packed so that matching it is one comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PackedToken(u128);

impl PackedToken {
    const MAX_LEN: usize = 16;

    /// Truncates `text` to 16 bytes, so `GEORADIUSBYMEMBER` also matches its `_RO` form.
    #[inline(always)]
    pub const fn new(text: &[u8]) -> Self {
        match text.split_at_checked(8) {
            None => Self(pack_bytes(text) as u128),
            Some((low_bytes, high_bytes)) => {
                Self(pack_bytes(low_bytes) as u128 | (pack_bytes(high_bytes) as u128) << 64)
            }
        }
    }

    /// The server compares options as C strings, so they end at a NUL. No option is longer than 8
    /// bytes, and mapping longer text to the empty token lets the compiler compare 64 bits only.
    #[inline(always)]
    pub fn from_option(text: &[u8]) -> Self {
        #[cold]
        fn pack_until_nul(text: &[u8]) -> u64 {
            let end = text.iter().take(9).position(|&byte| byte == 0);
            end.map_or(0, |end| pack_bytes(&text[..end]))
        }
        let packed_bytes = pack_bytes(text);
        let is_complete = text.len() <= 8 && Self(packed_bytes.into()).is_ascii_without_nul();
        Self(u128::from(if is_complete { packed_bytes } else { pack_until_nul(text) }))
    }

    /// A hash table index below `slot_count`, which must be a power of two. `seed` must be odd.
    #[inline(always)]
    pub(super) const fn get_slot(self, seed: u64, slot_count: usize) -> usize {
        ((self.0 as u64).wrapping_mul(seed) >> (u64::BITS - slot_count.ilog2())) as usize
    }

    /// Whether it is ASCII without a NUL.
    #[inline]
    pub fn is_ascii_without_nul(self) -> bool {
        self.0 & u128::from_le_bytes([0x80; Self::MAX_LEN]) == 0
    }

    pub fn to_vec(self) -> Vec<u8> {
        self.0.to_le_bytes().into_iter().take_while(|&byte| byte != 0).collect()
    }
}

/// Each byte in lower case. A NUL must not look like the end, so it becomes 0x80.
const LOWERCASE_TABLE: [u8; 256] = {
    let (mut table, mut byte) = ([0x80; 256], 1);
    while byte < table.len() {
        table[byte] = (byte as u8).to_ascii_lowercase();
        byte += 1;
    }
    table
};

/// Packs the first 8 bytes, mapped through `LOWERCASE_TABLE`.
#[inline(always)]
const fn pack_bytes(text: &[u8]) -> u64 {
    let (mut packed_bytes, mut index) = (0, 0);
    while index < 8 && index < text.len() {
        packed_bytes |= (LOWERCASE_TABLE[text[index] as usize] as u64) << (8 * index);
        index += 1;
    }
    packed_bytes
}

/// Declares a [`PackedToken`] constant for each name, for use in `match`.
#[macro_export]
macro_rules! keywords {
    ($($visibility:vis $name:ident)*) => {
        $($visibility const $name: $crate::syntax::token::PackedToken =
            $crate::syntax::token::PackedToken::new(stringify!($name).as_bytes());)*
    };
}
pub use keywords;

/// Only the canonical spelling is an integer: no `+`, leading zero, `-0` or space.
#[inline(always)]
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let parse_magnitude = |digits: &[u8]| {
        let append_digit = |sum: u64, digit: &u8| {
            let value = u64::from(digit & 0xf);
            digit.is_ascii_digit().then(|| sum.wrapping_mul(10).wrapping_add(value))
        };
        digits.iter().try_fold(0, append_digit)
    };
    match text {
        // Nineteen digits always fit in 64 bits.
        _ if text.len() > 20 => None,
        b"0" => Some(0),
        [b'1'..=b'9', ..] if text.len() <= 19 => parse_magnitude(text)?.try_into().ok(),
        [b'-', digits @ ..] if matches!(digits, [b'1'..=b'9', ..]) => {
            0i64.checked_sub_unsigned(parse_magnitude(digits)?)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_ignore_case_and_end_at_a_nul() {
        keywords!(KEEPTTL);
        assert_eq!(PackedToken::from_option(b"KeepTTL"), KEEPTTL);
        assert_eq!(PackedToken::from_option(b"keepttl\0and a long tail"), KEEPTTL);
        assert_ne!(PackedToken::from_option(b"keepttls"), KEEPTTL);
        assert_eq!(PackedToken::from_option(b"saturate\0!"), PackedToken::new(b"saturate"));
        assert_ne!(PackedToken::from_option(b"saturated"), PackedToken::new(b"saturate"));
        assert_ne!(PackedToken::new(b"keepttl\0"), KEEPTTL);
        assert_eq!(KEEPTTL.to_vec(), b"keepttl");
    }

    #[test]
    fn every_byte_at_every_index_is_packed_in_lower_case() {
        for (len, byte) in (1..=18).flat_map(|len| (0..=255u8).map(move |byte| (len, byte))) {
            for index in 0..len {
                let mut text = b"aBcDeFgHiJkLmNoPqR"[..len].to_vec();
                text[index] = byte;
                let fold_byte =
                    |&byte: &u8| if byte == 0 { 0x80 } else { byte.to_ascii_lowercase() };
                let expected: Vec<_> = text.iter().take(16).map(fold_byte).collect();
                assert_eq!(PackedToken::new(&text).to_vec(), expected, "{text:?}");
            }
        }
    }

    #[test]
    fn integers_have_one_spelling() {
        assert_eq!(parse_integer(b"-9223372036854775808"), Some(i64::MIN));
        for invalid_text in ["", "+1", "01", "-0", " 1", "1 ", "1.0", "9223372036854775808"] {
            assert_eq!(parse_integer(invalid_text.as_bytes()), None, "{invalid_text:?}");
        }
    }
}
