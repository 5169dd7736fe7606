//! The version of the server under test, and the features that depend on it.

use std::sync::LazyLock;

use crate::{Server, ServerBuilder, get_server_path};

/// Each version is `(major, minor)`.
pub struct ServerVersion {
    /// Valkey reports 7.2.
    pub redis_version: (u32, u32),
    pub valkey_version: Option<(u32, u32)>,
}

pub fn get_server_version() -> &'static ServerVersion {
    static VERSION: LazyLock<ServerVersion> = LazyLock::new(|| {
        let (_server, mut client) =
            ServerBuilder::from_program(get_server_path()).start_and_connect();
        let mut get_version = |field| {
            let text = client.get_info_field("server", field)?;
            let mut components = text.split('.').map(|component| component.parse().unwrap());
            components.next().zip(components.next())
        };
        ServerVersion {
            redis_version: get_version("redis_version").unwrap(),
            valkey_version: get_version("valkey_version"),
        }
    });
    &VERSION
}

impl ServerVersion {
    /// Whether the module subscribes to the `new` event. Redis 6.2 lacks that event, and it is
    /// unsafe on some Valkey releases.
    pub fn has_new_key_event(&self) -> bool {
        static HAS_NEW_KEY_EVENT: LazyLock<bool> = LazyLock::new(|| {
            let (_server, mut client) = Server::start_with_rules("k audit");
            let event_classes = client.get_info_field("safestr", "safestr_events").unwrap();
            event_classes.split(' ').any(|event_class| event_class == "new")
        });
        *HAS_NEW_KEY_EVENT
    }

    /// Whether the module detects that an `INCR` has created no key, from the `new` event or from
    /// the key count.
    pub fn detects_in_place_updates(&self) -> bool {
        self.has_new_key_event() || matches!(self.valkey_version, Some((8, 1) | (9, 0)))
    }

    pub fn has_field_ttls(&self) -> bool {
        self.redis_version >= (7, 4) || self.valkey_version >= Some((9, 0))
    }
}
