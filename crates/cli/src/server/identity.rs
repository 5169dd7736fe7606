//! What a server reports about itself.
//!
//! A proxy or a compatible server may lack `HELLO`, and an ACL may deny `INFO`, so each field comes
//! from whichever command provides it. `None` means unknown, and never implies a default.

use std::collections::HashMap;

use redis::{FromRedisValue, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Standalone,
    Cluster,
    Sentinel,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Primary,
    Replica,
}

#[derive(Default)]
pub struct Identity {
    /// Unique to the server's process.
    pub run_id: Option<String>,
    pub mode: Option<Mode>,
    /// From `HELLO` only. `super::replication` has the other sources.
    pub role: Option<Role>,
    /// `None` on Redis.
    pub valkey_version: Option<String>,
}

impl Identity {
    /// From the fields of `HELLO` and of `INFO server`.
    pub fn from_replies(hello: &HashMap<String, Value>, mut info: HashMap<String, String>) -> Self {
        let get_hello_field = |name: &str| String::from_redis_value_ref(hello.get(name)?).ok();
        let mode = get_hello_field("mode")
            .or_else(|| info.remove("redis_mode"))
            .or_else(|| info.remove("server_mode"));
        let is_valkey = get_hello_field("server").is_some_and(|server| server == "valkey");
        let hello_version = get_hello_field("version").filter(|_| is_valkey);
        Self {
            run_id: info.remove("run_id"),
            mode: mode.map(|mode| match &*mode {
                "cluster" => Mode::Cluster,
                "sentinel" => Mode::Sentinel,
                _ => Mode::Standalone,
            }),
            role: get_hello_field("role").and_then(|role| Role::parse(&role)),
            valkey_version: info.remove("valkey_version").or(hello_version),
        }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Replica => "replica",
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "master" | "primary" => Some(Self::Primary),
            "slave" | "replica" => Some(Self::Replica),
            _ => None,
        }
    }
}
