//! A client's user, address and name.

use safestr_core::keyspace::ClientInfo;

use crate::host::{Ctx, OK, OwnedStr, raw};

impl Ctx {
    /// `None` unless the client is a connection with a user: not a script, a module or a primary.
    #[inline]
    pub fn get_user_name(&self, id: u64) -> Option<OwnedStr> {
        // SAFETY: the server validates `id`, and returns an owned string or null.
        unsafe { OwnedStr::from_raw(api!(RedisModule_GetClientUserNameById)(self.as_raw(), id)) }
    }

    pub fn describe_client(&self, id: u64) -> Option<ClientInfo> {
        let user = self.get_user_name(id)?.as_bytes().to_vec();
        // SAFETY: a client with a user name is a connection.
        let info = unsafe { get_connection_info(id) }?;
        let ip_bytes = info.addr.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0);
        let ip: String = ip_bytes.map(char::from).collect();
        let is_unix_socket =
            info.flags & u64::from(raw::REDISMODULE_CLIENTINFO_FLAG_UNIXSOCKET) != 0;
        let address = match info.port {
            _ if is_unix_socket => "unix".into(),
            port if ip.contains(':') => format!("[{ip}]:{port}"),
            port => format!("{ip}:{port}"),
        };
        // SAFETY: the server validates `id`, and returns an owned string or null.
        let name = unsafe {
            raw::RedisModule_GetClientNameById
                .and_then(|get_name| OwnedStr::from_raw(get_name(self.as_raw(), id)))
        };
        Some(ClientInfo { address, user, name: name.map(|name| name.as_bytes().to_vec()) })
    }

    /// Whether the client is in a `MULTI` or blocked.
    pub fn is_client_waiting(&self, id: u64) -> bool {
        use raw::{REDISMODULE_CLIENTINFO_FLAG_BLOCKED, REDISMODULE_CLIENTINFO_FLAG_MULTI};
        let flags = REDISMODULE_CLIENTINFO_FLAG_MULTI | REDISMODULE_CLIENTINFO_FLAG_BLOCKED;
        // SAFETY: a script's client is excluded, and the id of a module's client is never exposed.
        let info = (!self.get_state().is_in_script).then(|| unsafe { get_connection_info(id) });
        info.flatten().is_some_and(|info| info.flags & u64::from(flags) != 0)
    }
}

/// # Safety
/// `id` must not be that of a script or module client that is running a command: Valkey would
/// read its socket and crash.
unsafe fn get_connection_info(id: u64) -> Option<raw::RedisModuleClientInfo> {
    let mut info =
        raw::RedisModuleClientInfo { version: 1, flags: 0, id, addr: [0; 46], port: 0, db: 0 };
    // SAFETY: `info` has the layout of the version that it declares.
    let status = unsafe { api!(RedisModule_GetClientInfoById)((&raw mut info).cast(), id) };
    (status == OK).then_some(info)
}
