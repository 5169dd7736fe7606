//! The errors of policy text, with their user-facing messages.

use std::fmt;

use super::duration::DurationText;
use super::rule::{MAX_PATTERN_LEN, MAX_RULES, Mode, escape_bytes};
use crate::types::Millis;

/// A token in an error is truncated to this length; the server keeps 256 bytes of a config error.
pub(super) const QUOTED_LEN: usize = 48;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PolicyError {
    #[error("rule {number} {pattern}: {error}")]
    Rule { number: usize, pattern: QuotedToken, error: RuleError },
    #[error("a policy has at most {MAX_RULES} rules")]
    TooManyRules,
    #[error("this is not UTF-8: save the file as UTF-8, and write a raw byte as \\xHH")]
    NotUtf8,
    #[error(
        "load argument {0} contains a newline, a quote or a NUL, which CONFIG REWRITE would turn \
         into a file that cannot start: separate rules with ; and write such a byte as \\xHH"
    )]
    UnsafeArgument(QuotedToken),
    #[error("the comment in load argument {0} would hide the arguments after it: remove it")]
    CommentInArgument(QuotedToken),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleError {
    #[error("a mode must follow the pattern: audit, repair, reject or exempt")]
    NoMode,
    #[error("{0} is not a mode: use audit, repair, reject or exempt")]
    UnknownMode(QuotedToken),
    #[error(
        "{0} is not an option (ttl, max, type, db, grace, renew, sweep) or a pattern followed by a mode"
    )]
    UnknownOption(QuotedToken),
    #[error("{0} is not valid with {mode}", mode = .1.name())]
    NotInMode(QuotedToken, Mode),
    #[error("{0} is given twice")]
    RepeatedOption(QuotedToken),
    #[error("{0} needs a value")]
    NoValue(QuotedToken),
    #[error("{0} is not a duration such as 500ms, 90s, 30m, 12h or 7d, up to 100 years")]
    InvalidDuration(QuotedToken),
    #[error("{0} must be above zero, not {1}")]
    ZeroDuration(QuotedToken, QuotedToken),
    #[error("{0} is not a type: use string, list, set, zset, hash, stream or any")]
    UnknownType(QuotedToken),
    #[error("'{mode}' needs a ttl, as in: {mode} ttl 30m", mode = .0.name())]
    NoTtl(Mode),
    #[error("'renew' needs a ttl, as in: ttl 30m renew")]
    RenewWithoutTtl,
    #[error("{0} is not the number of a database")]
    InvalidDb(QuotedToken),
    #[error(
        "its comment is ambiguous, as {0} after the ; reads like a rule: give that a line of its \
         own, or take the ; out of the comment"
    )]
    AmbiguousComment(QuotedToken),
    #[error("'ttl' {} is above 'max' {}", DurationText(*.0), DurationText(*.1))]
    TtlOverMax(Millis, Millis),
    #[error("a pattern without a wildcard names one key: add * to match a prefix")]
    BarePrefix,
    #[error("patterns are not quoted: remove the quotes, or write the first as \\xHH")]
    QuotedPattern,
    #[error("a pattern is at most {MAX_PATTERN_LEN} bytes")]
    LongPattern,
    #[error("rule {0} has the same pattern and other settings")]
    Duplicate(usize),
    #[error("the text contains a NUL byte: save it as UTF-8, and write a NUL as \\x00")]
    NulByte,
    #[error("{0} contains an invisible character: remove it, or write it as shown here")]
    InvisibleChar(QuotedToken),
}

/// A token of user input, escaped and truncated for one line of a reply or the log.
#[derive(Debug, PartialEq, Eq)]
pub struct QuotedToken(String);

impl QuotedToken {
    pub fn new(token: &[u8]) -> Self {
        let mut text = escape_bytes(&token[..token.len().min(QUOTED_LEN + 1)]);
        if text.len() > QUOTED_LEN {
            text.replace_range(QUOTED_LEN.., "...");
        }
        Self(text)
    }
}

impl fmt::Display for QuotedToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "'{}'", self.0)
    }
}
