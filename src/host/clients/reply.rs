//! A command returns its reply as a value, so that exactly one is sent, even after a panic.

use std::ffi::{CStr, c_long};

use safestr_core::syntax::condition::DIGEST_LEN;

use crate::error::Result;
use crate::host::{CallReply, Ctx, LongDouble, SERVER, raw, to_c_string};

pub enum Reply {
    Ok,
    Nil,
    Integer(i64),
    IntegerPair([i64; 2]),
    Float(LongDouble),
    Bulk(Vec<u8>),
    Digest([u8; DIGEST_LEN]),
    /// A simple string, which redis-cli prints without quotes.
    Status(String),
    Array(Vec<Reply>),
    /// A flat array in RESP2, and on Redis 6.2, which has no maps for modules.
    Map(Vec<(&'static str, Reply)>),
    /// The reply of a nested built-in command.
    Forwarded(CallReply),
    /// The client is blocked and gets its reply later.
    Deferred,
}

impl Reply {
    pub fn from_bytes(bytes: impl AsRef<[u8]>) -> Self {
        Self::Bulk(bytes.as_ref().to_vec())
    }

    pub fn from_count(count: impl TryInto<i64>) -> Self {
        Self::Integer(count.try_into().unwrap_or(i64::MAX))
    }

    pub fn from_optional_bytes(bytes: Option<impl AsRef<[u8]>>) -> Self {
        bytes.map_or(Self::Nil, Self::from_bytes)
    }

    pub fn from_optional_integer(value: Option<impl Into<i64>>) -> Self {
        value.map_or(Self::Nil, |value| Self::Integer(value.into()))
    }
}

impl Ctx {
    #[inline]
    pub(in crate::host) fn send_result(&self, result: &Result<Reply>) {
        match result {
            Ok(reply) => self.send_reply(reply),
            Err(error) => {
                let text = to_c_string(&error.to_string());
                // SAFETY: the context is alive, and the text is one line.
                unsafe { api!(RedisModule_ReplyWithError)(self.as_raw(), text.as_ptr()) };
            }
        }
    }

    /// Redis 6.2 does not report a client's protocol.
    fn may_use_resp3(&self) -> bool {
        SERVER.redis_version < (7, 0, 0) || self.has_flag(raw::REDISMODULE_CTX_FLAGS_RESP3)
    }

    fn send_reply(&self, reply: &Reply) {
        let ctx = self.as_raw();
        // SAFETY: the context is alive, the server copies each argument, and each array or map
        // header is followed by its number of elements.
        unsafe {
            let send_bulk = |bytes: &[u8]| {
                api!(RedisModule_ReplyWithStringBuffer)(ctx, bytes.as_ptr().cast(), bytes.len());
            };
            let send_status =
                |text: &CStr| _ = api!(RedisModule_ReplyWithSimpleString)(ctx, text.as_ptr());
            let send_integer = |value| _ = api!(RedisModule_ReplyWithLongLong)(ctx, value);
            match reply {
                Reply::Deferred => {}
                Reply::Ok => send_status(c"OK"),
                Reply::Status(text) => send_status(&to_c_string(text)),
                Reply::Nil => _ = api!(RedisModule_ReplyWithNull)(ctx),
                Reply::Integer(value) => send_integer(*value),
                Reply::IntegerPair(pair) => {
                    api!(RedisModule_ReplyWithArray)(ctx, 2);
                    pair.iter().copied().for_each(send_integer);
                }
                Reply::Float(value) if self.may_use_resp3() => value.send_reply(self),
                Reply::Float(value) => send_bulk(&value.to_decimal()),
                Reply::Bulk(bytes) => send_bulk(bytes),
                Reply::Digest(bytes) => send_bulk(bytes),
                // Nil is the only RESP2 reply that must be converted for a RESP3 client.
                Reply::Forwarded(reply) if reply.as_view().is_nil() => self.send_reply(&Reply::Nil),
                Reply::Forwarded(reply) => {
                    _ = api!(RedisModule_ReplyWithCallReply)(ctx, reply.as_raw())
                }
                Reply::Array(items) => {
                    api!(RedisModule_ReplyWithArray)(ctx, items.len() as c_long);
                    items.iter().for_each(|item| self.send_reply(item));
                }
                Reply::Map(fields) => {
                    match raw::RedisModule_ReplyWithMap {
                        Some(send_map_header) => send_map_header(ctx, fields.len() as c_long),
                        None => api!(RedisModule_ReplyWithArray)(ctx, 2 * fields.len() as c_long),
                    };
                    for (name, value) in fields {
                        send_bulk(name.as_bytes());
                        self.send_reply(value);
                    }
                }
            }
        }
    }
}
