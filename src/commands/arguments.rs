//! The arguments that several commands share: their documentation and validation.

use safestr_core::policy::error::RuleError;
use safestr_core::policy::glob::Glob;
use safestr_core::policy::rule::MAX_PATTERN_LEN;
use safestr_core::types::Db;

use crate::error::{Error, Result};
use crate::host::{Arg, Ctx, Spec};

pub const ADMIN_SPEC: Spec = Spec {
    flags: "admin deny-script allow-loading allow-stale",
    categories: c"admin slow dangerous",
    ..Spec::DEFAULT
};

pub const VALUE: Arg = Arg::new_string(c"value");
pub const NX: Arg = Arg::new_keyword(c"nx", c"NX");
pub const XX: Arg = Arg::new_keyword(c"xx", c"XX");
pub const IFEQ: Arg = Arg::new_string(c"ifeq-value").with_token(c"IFEQ");
pub const IFNE: Arg = Arg::new_string(c"ifne-value").with_token(c"IFNE");
pub const IFDEQ: Arg = Arg::new_string(c"ifdeq-digest").with_token(c"IFDEQ");
pub const IFDNE: Arg = Arg::new_string(c"ifdne-digest").with_token(c"IFDNE");
pub const SET_CONDITION: Arg =
    Arg::new_one_of(c"condition", &[NX, XX, IFEQ, IFNE, IFDEQ, IFDNE]).optional();
pub const GET: Arg = Arg::new_keyword(c"get", c"GET").optional();

pub const EX: Arg = Arg::new_integer(c"seconds").with_token(c"EX");
pub const PX: Arg = Arg::new_integer(c"milliseconds").with_token(c"PX");
pub const EXAT: Arg = Arg::new_unix_time(c"unix-time-seconds").with_token(c"EXAT");
pub const PXAT: Arg = Arg::new_unix_time(c"unix-time-milliseconds").with_token(c"PXAT");
pub const KEEPTTL: Arg = Arg::new_keyword(c"keepttl", c"KEEPTTL");
pub const PERSIST: Arg = Arg::new_keyword(c"persist", c"PERSIST");
pub const SET_EXPIRATION: Arg =
    Arg::new_one_of(c"expiration", &[EX, PX, EXAT, PXAT, KEEPTTL]).optional();

pub const MATCH: Arg = Arg::PATTERN.with_token(c"MATCH").optional();
pub const DB: Arg = Arg::new_integer(c"database").with_token(c"DB").optional();

pub fn parse_pattern(text: &[u8]) -> Result<Glob, RuleError> {
    if text.len() > MAX_PATTERN_LEN { Err(RuleError::LongPattern) } else { Ok(Glob::new(text)) }
}

pub fn check_db(ctx: &mut Ctx, db: Option<Db>) -> Result<()> {
    let is_valid = db.is_none_or(|db| ctx.select_db(db).is_some());
    if is_valid { Ok(()) } else { Err(Error::Usage("DB index is out of range")) }
}
