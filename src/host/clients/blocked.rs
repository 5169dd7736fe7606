//! A blocked client, which waits for its reply while the server serves other clients.

use std::cell::RefCell;
use std::ffi::{c_int, c_void};

use crate::error::{Error, Result};
use crate::host::{Ctx, CtxPtr, EntryPoint, Global, OK, Reply, StrPtr, catch_panic, raw};

type ClientHandle = *mut raw::RedisModuleBlockedClient;

/// Dropping it sends `result`.
pub struct BlockedClient {
    handle: ClientHandle,
    /// An internal error until it is set, which is the reply after a panic.
    pub result: Result<Reply>,
    waiting_clients: &'static RefCell<Vec<ClientHandle>>,
}

/// The clients that are still connected and blocked. The handles of others must be released too.
static WAITING_CLIENTS: Global<RefCell<Vec<ClientHandle>>> = Global::new(RefCell::new(Vec::new()));

impl Ctx {
    /// `None` in a `MULTI` or a script. Otherwise the command must return `Reply::Deferred`.
    pub fn block_client(&self) -> Option<BlockedClient> {
        let (state, waiting_clients) = (self.get_state(), WAITING_CLIENTS.get(self));
        let denies_blocking = self.has_flag(raw::REDISMODULE_CTX_FLAGS_DENY_BLOCKING);
        // SAFETY: this is a command's context, and its client may block.
        (!state.is_in_exec && !state.is_in_script && !denies_blocking).then(|| unsafe {
            let block = api!(RedisModule_BlockClient);
            let handle = block(self.as_raw(), Some(on_reply), Some(on_unblock), Some(on_free), 0);
            api!(RedisModule_SetDisconnectCallback)(handle, Some(on_disconnect));
            waiting_clients.borrow_mut().push(handle);
            BlockedClient { handle, result: Err(Error::Internal), waiting_clients }
        })
    }
}

impl BlockedClient {
    /// False once the client has disconnected or been unblocked.
    pub fn is_waiting(&self) -> bool {
        self.waiting_clients.borrow().contains(&self.handle)
    }
}

impl Drop for BlockedClient {
    fn drop(&mut self) {
        let result = Box::new(std::mem::replace(&mut self.result, Ok(Reply::Nil)));
        self.waiting_clients.borrow_mut().retain(|&other_handle| other_handle != self.handle);
        // SAFETY: releases the handle exactly once. The server passes the box to `on_free`.
        unsafe { api!(RedisModule_UnblockClient)(self.handle, Box::into_raw(result).cast()) };
    }
}

fn remove_waiting_client(ctx: &Ctx, handle: ClientHandle) {
    WAITING_CLIENTS.get(ctx).borrow_mut().retain(|&other_handle| other_handle != handle);
}

unsafe extern "C" fn on_reply(ctx: CtxPtr, _: *mut StrPtr, _: c_int) -> c_int {
    // SAFETY: the context is alive, and its private data is the box from `drop`.
    catch_panic(EntryPoint::Reply, || unsafe {
        let result = api!(RedisModule_GetBlockedClientPrivateData)(ctx).cast::<Result<Reply>>();
        Ctx::from_raw(ctx).send_result(&*result);
    });
    OK
}

/// Called for `CLIENT UNBLOCK`.
unsafe extern "C" fn on_unblock(ctx: CtxPtr, _: *mut StrPtr, _: c_int) -> c_int {
    // SAFETY: the context is alive, and belongs to a blocked client.
    catch_panic(EntryPoint::Reply, || unsafe {
        remove_waiting_client(Ctx::from_raw(ctx), api!(RedisModule_GetBlockedClientHandle)(ctx));
        Ctx::from_raw(ctx).send_result(&Err(Error::Unblocked));
    });
    OK
}

unsafe extern "C" fn on_disconnect(ctx: CtxPtr, handle: ClientHandle) {
    // SAFETY: the server passes a live context.
    catch_panic(EntryPoint::Event, || remove_waiting_client(unsafe { Ctx::from_raw(ctx) }, handle));
}

unsafe extern "C" fn on_free(_: CtxPtr, result: *mut c_void) {
    // SAFETY: this is the box from `drop`, which the server passes exactly once.
    let result: Box<Result<Reply>> = unsafe { Box::from_raw(result.cast()) };
    catch_panic(EntryPoint::Reply, || drop(result));
}
