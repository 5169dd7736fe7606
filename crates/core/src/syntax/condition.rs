//! The conditions of `SET` and `DELEX`, and the digest that two of them compare.

use super::StringError;
use super::token::{PackedToken, keywords};

pub const DIGEST_LEN: usize = 16;

/// XXH3-64 of a value, in lower-case hex.
pub fn compute_value_digest(value: &[u8]) -> [u8; DIGEST_LEN] {
    let hash = xxhash_rust::xxh3::xxh3_64(value);
    std::array::from_fn(|index| b"0123456789abcdef"[(hash >> (60 - 4 * index)) as usize & 0xf])
}

/// A comparison with a string's current value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    Equal,
    NotEqual,
    DigestEqual,
    DigestNotEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Missing,
    Exists,
    /// The comparison and the index of its operand.
    Value(Comparison, usize),
}

impl Comparison {
    pub const ALL: [Self; 4] =
        [Self::Equal, Self::NotEqual, Self::DigestEqual, Self::DigestNotEqual];

    pub fn from_token(token: PackedToken) -> Option<Self> {
        keywords!(IFEQ IFNE IFDEQ IFDNE);
        match token {
            IFEQ => Some(Self::Equal),
            IFNE => Some(Self::NotEqual),
            IFDEQ => Some(Self::DigestEqual),
            IFDNE => Some(Self::DigestNotEqual),
            _ => None,
        }
    }

    pub fn keyword(self) -> &'static str {
        match self {
            Self::Equal => "IFEQ",
            Self::NotEqual => "IFNE",
            Self::DigestEqual => "IFDEQ",
            Self::DigestNotEqual => "IFDNE",
        }
    }

    /// Whether the condition is met when the value differs from the operand, or is missing.
    pub fn is_negated(self) -> bool {
        matches!(self, Self::NotEqual | Self::DigestNotEqual)
    }

    /// Compares a value of `len` bytes with `operand`. It is read only if `len` does not decide.
    pub fn is_match<V: AsRef<[u8]>, E: From<StringError>>(
        self,
        operand: &[u8],
        len: usize,
        read_value: impl FnOnce() -> Result<V, E>,
    ) -> Result<bool, E> {
        let is_equal = match self {
            Self::Equal | Self::NotEqual => {
                len == operand.len() && read_value()?.as_ref() == operand
            }
            _ if operand.len() != DIGEST_LEN => return Err(StringError::DigestLength.into()),
            _ => compute_value_digest(read_value()?.as_ref()).eq_ignore_ascii_case(operand),
        };
        Ok(is_equal != self.is_negated())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_match(comparison: Comparison, operand: &str) -> Result<bool, StringError> {
        comparison.is_match(operand.as_bytes(), 11, || Ok("Hello world"))
    }

    #[test]
    fn compares_by_value_and_by_digest() {
        assert_eq!(&compute_value_digest(b"Hello world"), b"b6acb9d84a38ff74");
        assert_eq!(is_match(Comparison::Equal, "Hello world"), Ok(true));
        assert_eq!(is_match(Comparison::NotEqual, "Hello World"), Ok(true));
        assert_eq!(is_match(Comparison::DigestEqual, "B6ACB9D84A38FF74"), Ok(true));
        assert_eq!(is_match(Comparison::DigestNotEqual, "not hex, 16 long"), Ok(true));
        assert_eq!(is_match(Comparison::DigestEqual, "b6ac"), Err(StringError::DigestLength));
    }
}
