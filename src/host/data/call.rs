//! Calls and replicates built-in commands. A write made by a call has the same encoding, events and
//! replication as one from a client.

use std::ffi::c_char;
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};

use safestr_core::syntax::builtin::Builtin;

use crate::error::{Error, Result};
use crate::host::{Argv, Ctx, CtxPtr, OwnedStr, SERVER, StrPtr, get_errno, raw};

type ReplyPtr = *mut raw::RedisModuleCallReply;
/// `RedisModule_Call` or `RedisModule_Replicate`.
type VariadicFn<R> = unsafe extern "C" fn(CtxPtr, *const c_char, *const c_char, ...) -> R;

/// A reply that is not an error.
pub struct CallReply(NonNull<raw::RedisModuleCallReply>);

/// A borrowed reply or element of one. A missing element is null, and has no type.
#[derive(Clone, Copy)]
pub struct ReplyView<'a>(ReplyPtr, PhantomData<&'a CallReply>);

/// The format strings with these flags: one for each number of arguments up to five, and one for a
/// vector, which costs the server a reallocation.
macro_rules! formats {
    ($flags:literal) => {
        formats!($flags: "" "s" "ss" "sss" "ssss" "sssss" "v")
    };
    ($flags:literal: $($arguments:literal)*) => {
        &[$(concat!($flags, $arguments, "\0"),)*]
    };
}

type Formats = &'static [&'static str; 7];

impl Ctx {
    /// Runs a command without replicating it.
    #[inline]
    pub fn call_local(&mut self, command: Builtin, args: Argv) -> Result<CallReply> {
        self.run_call(command, formats!(""), args)
    }

    /// Runs and replicates a command that stores none of its arguments as a value.
    #[inline]
    pub fn call_replicated(&mut self, command: Builtin, args: Argv) -> Result<CallReply> {
        self.run_call(command, formats!("!"), args)
    }

    /// As `call_replicated`. From Redis 7.0 on, the reply is in the client's protocol.
    pub fn call_for_client(&mut self, command: Builtin, args: Argv) -> Result<CallReply> {
        let formats =
            if SERVER.redis_version >= (7, 0, 0) { formats!("!0") } else { formats!("!") };
        self.run_call(command, formats, args)
    }

    /// Runs and replicates `SET`, with a key, a value and at most two more arguments.
    #[inline]
    pub(super) fn call_set(&mut self, args: Argv) -> Result<()> {
        let value = args[1].as_bytes();
        // The server encodes a value, for example as an integer, only if it has no other reference.
        if SERVER.can_share_value(value.len()) {
            return self.call_replicated(Builtin::Set, args).map(drop);
        }
        let (ctx, name) = (self.as_raw(), Builtin::Set.c_name().as_ptr());
        let format = [c"!sb", c"!sbs", c"!sbss"][args.len() - 2].as_ptr();
        let ([key, _, option, time], value, len) = (to_pointers(args), value.as_ptr(), value.len());
        // SAFETY: the format takes a string, a buffer with its length, and the remaining strings.
        let reply =
            unsafe { api!(RedisModule_Call)(ctx, name, format, key, value, len, option, time) };
        CallReply::new(reply, Builtin::Set).map(drop)
    }

    /// Sends a command to replicas and the AOF without running it.
    #[inline(always)]
    pub(super) fn replicate_command(&mut self, command: Builtin, args: Argv) {
        // SAFETY: the API table is written only by the load.
        self.call_variadic(unsafe { api!(RedisModule_Replicate) }, command, formats!(""), args);
    }

    /// Sends `PING message` to replicas, but not to the AOF.
    pub fn replicate_ping(&mut self, message: &[u8]) {
        // SAFETY: the API table is written only by the load.
        let replicate_fn = unsafe { api!(RedisModule_Replicate) };
        self.call_variadic(replicate_fn, Builtin::Ping, formats!("A"), &[&OwnedStr::new(message)]);
    }

    #[inline(always)]
    fn run_call(&mut self, command: Builtin, formats: Formats, args: Argv) -> Result<CallReply> {
        // SAFETY: the API table is written only by the load.
        let call = unsafe { api!(RedisModule_Call) };
        CallReply::new(self.call_variadic(call, command, formats, args), command)
    }

    #[inline(always)]
    fn call_variadic<R>(
        &mut self,
        function: VariadicFn<R>,
        command: Builtin,
        formats: Formats,
        args: Argv,
    ) -> R {
        let (ctx, name) = (self.as_raw(), command.c_name().as_ptr());
        let format = formats[args.len().min(formats.len() - 1)].as_ptr().cast();
        let [arg1, arg2, arg3, arg4, arg5] = to_pointers(args);
        // SAFETY: each format ends in a NUL, and takes exactly `args.len()` live strings.
        unsafe {
            match args.len() {
                ..=5 => function(ctx, name, format, arg1, arg2, arg3, arg4, arg5),
                len => function(ctx, name, format, args.as_ptr(), len),
            }
        }
    }
}

/// The first `N` strings for a variadic function, padded with nulls.
#[inline]
fn to_pointers<const N: usize>(args: Argv) -> [StrPtr; N] {
    std::array::from_fn(|index| args.get(index).map_or(null_mut(), |arg| arg.as_raw()))
}

impl CallReply {
    #[inline(always)]
    fn new(reply: ReplyPtr, command: Builtin) -> Result<Self> {
        let reply = NonNull::new(reply).map(Self).ok_or_else(|| match get_errno() {
            libc::ENOENT => Error::MissingCommand(command),
            _ => Error::KeyNotServed,
        })?;
        // SAFETY: the text ends in a NUL. Reading its first byte avoids a parse on older servers.
        match unsafe { *api!(RedisModule_CallReplyProto)(reply.as_raw(), &mut 0) } as u8 {
            b'-' => Err(Error::Nested(String::from_utf8_lossy(reply.as_ref()).into_owned())),
            // Valkey 9 loses the error of some calls, such as a `GETSET` of a list.
            0 => Err(Error::NoReply(command)),
            _ => Ok(reply),
        }
    }

    pub(in crate::host) fn as_raw(&self) -> ReplyPtr {
        self.0.as_ptr()
    }

    pub fn as_view(&self) -> ReplyView<'_> {
        ReplyView(self.as_raw(), PhantomData)
    }
}

impl AsRef<[u8]> for CallReply {
    fn as_ref(&self) -> &[u8] {
        self.as_view().as_bytes()
    }
}

impl Drop for CallReply {
    fn drop(&mut self) {
        // SAFETY: `self` owns the reply, and no view outlives it.
        unsafe { api!(RedisModule_FreeCallReply)(self.as_raw()) }
    }
}

impl<'a> ReplyView<'a> {
    const MISSING_REPLY: Self = Self(null_mut(), PhantomData);

    fn has_type(self, reply_types: &[isize]) -> bool {
        // SAFETY: the reply lives for `'a`.
        let get_type = || unsafe { api!(RedisModule_CallReplyType)(self.0) } as isize;
        !self.0.is_null() && reply_types.contains(&get_type())
    }

    pub fn is_nil(self) -> bool {
        self.has_type(&[raw::REDISMODULE_REPLY_NULL])
    }

    /// Empty unless the reply is a string or an error.
    pub fn as_bytes(self) -> &'a [u8] {
        if !self.has_type(&[raw::REDISMODULE_REPLY_STRING, raw::REDISMODULE_REPLY_ERROR]) {
            return b"";
        }
        let mut len = 0;
        // SAFETY: the reply has text, which lives as long as the reply.
        unsafe {
            let start = api!(RedisModule_CallReplyStringPtr)(self.0, &mut len);
            std::slice::from_raw_parts(start.cast(), len)
        }
    }

    pub fn as_integer(self) -> Option<i64> {
        let is_integer = self.has_type(&[raw::REDISMODULE_REPLY_INTEGER]);
        // SAFETY: the reply is an integer.
        is_integer.then(|| unsafe { api!(RedisModule_CallReplyInteger)(self.0) })
    }

    /// The elements of an array. Empty for any other reply.
    pub fn iter_items(self) -> impl Iterator<Item = Self> {
        let is_array = self.has_type(&[raw::REDISMODULE_REPLY_ARRAY]);
        // SAFETY: the array owns its elements, and each index is below its length.
        unsafe {
            let len = if is_array { api!(RedisModule_CallReplyLength)(self.0) } else { 0 };
            let get_element = api!(RedisModule_CallReplyArrayElement);
            (0..len).map(move |index| Self(get_element(self.0, index), PhantomData))
        }
    }

    pub fn get_item(self, index: usize) -> Self {
        self.iter_items().nth(index).unwrap_or(Self::MISSING_REPLY)
    }

    /// A field of a map, which RESP2 sends as a flat array.
    pub fn get_field(self, name: &[u8]) -> Self {
        let position = self.iter_items().step_by(2).position(|key| key.as_bytes() == name);
        position.map_or(Self::MISSING_REPLY, |position| self.get_item(2 * position + 1))
    }
}
