//! The safe wrapper around the module API, and the only code that uses `unsafe`.
//!
//! It uses only the raw bindings of `redis-module`. That crate's upper layer aborts the server on a
//! panic, on a NUL in a string and on an API function that an old server lacks.
//!
//! Soundness rests on two invariants, which the compiler enforces:
//!
//! - A [`Ctx`] proves that this thread holds the server's lock. It cannot leave the thread, and
//!   every access to a [`Global`] requires one.
//! - Whatever may change or free a key takes `&mut Ctx`, and an open key borrows its context. So a
//!   key cannot change while its bytes are borrowed.
//!
//! Each directory imports only those before it: `base`, `server`, `data`, `clients`, `callbacks`.
#![allow(unsafe_code)]

/// Returns a function of the module API. Panics if the server lacks it, instead of calling null.
macro_rules! api {
    ($name:ident) => {{
        // Without arguments, this adds no instructions to the caller's fast path.
        #[cold]
        #[inline(never)]
        fn panic_missing_api() -> ! {
            panic!(concat!("the server lacks ", stringify!($name)))
        }
        let Some(function) = redis_module::raw::$name else { panic_missing_api() };
        function
    }};
}

/// Whether the server has a function of the module API.
macro_rules! has_api {
    ($name:ident) => {{
        // SAFETY: the API table is written once, before any other code of this module runs.
        let function = unsafe { redis_module::raw::$name };
        function.is_some()
    }};
}

/// Contexts, strings, module state and memory.
pub mod base {
    pub mod alloc;
    pub mod context;
    pub mod global;
    pub mod guard;
    pub mod os;
    pub mod string;
}

/// Server capabilities, cluster state and event subscriptions.
pub mod server {
    pub mod capabilities;
    pub mod cluster;
    pub mod info;
    pub mod subscription;
}

/// Reading and writing keys.
pub mod data {
    pub mod call;
    mod command_table;
    pub mod field_ttl;
    pub mod key;
    pub mod mutation;
    pub mod object;
    pub mod scan;
    pub mod set;
}

/// Client identity, ACL checks and replies.
pub mod clients {
    mod acl;
    pub(super) mod acl_62;
    pub mod blocked;
    pub(super) mod client;
    pub mod long_double;
    pub mod reply;
}

/// The entry points through which the server calls the module.
pub mod callbacks {
    pub mod command;
    pub mod config;
    pub mod filter;
    pub mod info;
    pub mod lifecycle;
    pub mod load;
    pub mod spec;
    pub mod timer;
}

pub use base::context::{Ctx, get_coarse_uptime, get_time, get_uptime, get_wall_time};
use base::context::{ERR, OK, find_api, get_errno, run_with_stable_time, to_c_string};
pub use base::context::{log_failure, log_notice, log_warning};
pub use base::global::{Global, LazyGlobal};
pub use base::guard::{EntryPoint, catch_panic};
pub use base::string::{Argv, OwnedStr, Str};
pub(crate) use base::string::{shared_str, static_str};
pub use callbacks::command::{Command, CommandEntry};
pub use callbacks::spec::{Arg, KeyAccess, KeyIndexes, KeySpec, Spec};
pub use clients::{long_double::LongDouble, reply::Reply};
pub use data::call::{CallReply, ReplyView};
pub use data::key::{Key, KeyHandle, OpenMode};
use redis_module::raw;
pub use server::{capabilities::SERVER, subscription::NotificationScope};

pub type CtxPtr = *mut raw::RedisModuleCtx;
pub type StrPtr = *mut raw::RedisModuleString;
type KeyPtr = *mut raw::RedisModuleKey;
