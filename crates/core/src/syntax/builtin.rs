//! The table of the server's built-in commands.
//!
//! No guarantee depends on its completeness: a command that it lacks is still tracked through its
//! keyspace events. A row makes a command cheaper to track, lets a rule refuse it, or lets the
//! module call it.

use std::ffi::CStr;

use super::expiry::ExpiryUnit;
use super::token::PackedToken;
use crate::types::KeyType;

/// A command's possible effect on a key's TTL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It has no effect, and is common enough that the filter should return immediately.
    Read,
    /// Its arguments can omit, drop or exceed a TTL.
    Ttl(Layout),
    /// It creates its first argument as this type, or updates it and keeps its TTL.
    Upsert(KeyType),
    /// It can create the key at this index without an event of the key's type.
    GenericWrite(usize),
    /// It runs other commands on its client's behalf.
    Script,
    /// It can change its client's user or name.
    Identity,
    Other,
}

/// The positions of the keys and the expiry in a command's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    Set,
    /// `key value`
    Pair,
    /// `key ttl value`
    SetEx(ExpiryUnit),
    /// `key value [key value …]`
    Pairs,
    MSetEx,
    GetEx,
    IncrEx,
    Expire(ExpiryUnit),
    Persist,
}

macro_rules! builtins {
    ($($variant:ident $name:literal $role:expr, $categories:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Builtin {
            $($variant,)*
        }

        impl Builtin {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub const fn c_name(self) -> &'static CStr {
                (const { &[$($name,)*] })[self as usize]
            }

            #[inline]
            pub const fn token(self) -> PackedToken {
                (const { &[$(PackedToken::new($name.to_bytes()),)*] })[self as usize]
            }

            #[inline]
            pub fn role(self) -> Role {
                use {Layout::*, Role::*};
                (const { &[$($role,)*] })[self as usize]
            }

            /// Its ACL categories on Redis 6.2, where the module evaluates ACLs itself. They are
            /// listed only for the commands whose permission the module checks.
            pub fn categories(self) -> &'static str {
                (const { &[$($categories,)*] })[self as usize]
            }
        }
    };
}

builtins! {
    Exists c"EXISTS" Read, "";
    Get c"GET" Read, "read string fast";
    HExists c"HEXISTS" Read, "";
    HGet c"HGET" Read, "";
    HGetAll c"HGETALL" Read, "";
    HMGet c"HMGET" Read, "";
    LLen c"LLEN" Read, "";
    LRange c"LRANGE" Read, "";
    MGet c"MGET" Read, "";
    PTtl c"PTTL" Read, "";
    SIsMember c"SISMEMBER" Read, "";
    SMembers c"SMEMBERS" Read, "";
    Ttl c"TTL" Read, "keyspace read fast";
    Type c"TYPE" Read, "";
    ZCard c"ZCARD" Read, "";
    ZRange c"ZRANGE" Read, "";
    ZScore c"ZSCORE" Read, "";

    Expire c"EXPIRE" Ttl(Expire(ExpiryUnit::Ex)), "keyspace write fast";
    ExpireAt c"EXPIREAT" Ttl(Expire(ExpiryUnit::ExAt)), "keyspace write fast";
    GetEx c"GETEX" Ttl(GetEx), "write string fast";
    GetSet c"GETSET" Ttl(Pair), "write string fast";
    IncrEx c"INCREX" Ttl(IncrEx), "";
    MSet c"MSET" Ttl(Pairs), "write string slow";
    MSetEx c"MSETEX" Ttl(MSetEx), "";
    MSetNx c"MSETNX" Ttl(Pairs), "write string slow";
    Persist c"PERSIST" Ttl(Persist), "keyspace write fast";
    PExpire c"PEXPIRE" Ttl(Expire(ExpiryUnit::Px)), "keyspace write fast";
    PExpireAt c"PEXPIREAT" Ttl(Expire(ExpiryUnit::PxAt)), "keyspace write fast";
    PSetEx c"PSETEX" Ttl(SetEx(ExpiryUnit::Px)), "write string slow";
    Set c"SET" Ttl(Set), "write string slow";
    SetEx c"SETEX" Ttl(SetEx(ExpiryUnit::Ex)), "write string slow";
    SetNx c"SETNX" Ttl(Pair), "write string fast";

    Append c"APPEND" Upsert(KeyType::String), "";
    Decr c"DECR" Upsert(KeyType::String), "";
    DecrBy c"DECRBY" Upsert(KeyType::String), "";
    Incr c"INCR" Upsert(KeyType::String), "";
    IncrBy c"INCRBY" Upsert(KeyType::String), "write string fast";
    IncrByFloat c"INCRBYFLOAT" Upsert(KeyType::String), "";
    HIncrBy c"HINCRBY" Upsert(KeyType::Hash), "";
    HMSet c"HMSET" Upsert(KeyType::Hash), "";
    HSet c"HSET" Upsert(KeyType::Hash), "";
    LPush c"LPUSH" Upsert(KeyType::List), "";
    RPush c"RPUSH" Upsert(KeyType::List), "";
    SAdd c"SADD" Upsert(KeyType::Set), "";
    XAdd c"XADD" Upsert(KeyType::Stream), "";
    ZAdd c"ZADD" Upsert(KeyType::ZSet), "";

    BitField c"BITFIELD" GenericWrite(1), "";
    Copy c"COPY" GenericWrite(2), "";
    Move c"MOVE" GenericWrite(1), "";
    Rename c"RENAME" GenericWrite(2), "";
    RenameNx c"RENAMENX" GenericWrite(2), "";
    Restore c"RESTORE" GenericWrite(1), "";
    RestoreAsking c"RESTORE-ASKING" GenericWrite(1), "";

    Eval c"EVAL" Script, "slow scripting";
    EvalSha c"EVALSHA" Script, "slow scripting";
    FCall c"FCALL" Script, "";

    Auth c"AUTH" Identity, "";
    Client c"CLIENT" Identity, "";
    Hello c"HELLO" Identity, "";
    Reset c"RESET" Identity, "";

    Acl c"ACL" Other, "admin slow dangerous";
    Cluster c"CLUSTER" Other, "";
    Command c"COMMAND" Other, "";
    Config c"CONFIG" Other, "admin slow dangerous";
    Del c"DEL" Other, "keyspace write slow";
    Discard c"DISCARD" Other, "";
    Exec c"EXEC" Other, "";
    HPTtl c"HPTTL" Other, "";
    Info c"INFO" Other, "";
    Memory c"MEMORY" Other, "";
    Module c"MODULE" Other, "";
    Multi c"MULTI" Other, "";
    Object c"OBJECT" Other, "keyspace read slow";
    Ping c"PING" Other, "";
    ReplConf c"REPLCONF" Other, "";
    Scan c"SCAN" Other, "keyspace read slow";
    Select c"SELECT" Other, "";
    SlowLog c"SLOWLOG" Other, "admin slow dangerous";
}

const SLOT_COUNT: usize = 512;

/// A perfect hash table and its seed. Every command's name is looked up here, and a `match` would
/// mispredict branches. Names must differ in their first 8 bytes, or no seed is found and the build
/// fails.
const BUILTINS_BY_NAME: ([Option<Builtin>; SLOT_COUNT], u64) = {
    const SEED_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let (mut table, mut seed, mut index) = ([None; SLOT_COUNT], SEED_MULTIPLIER, 0);
    while index < Builtin::ALL.len() {
        let builtin = Builtin::ALL[index];
        index += 1;
        if table[builtin.token().get_slot(seed, SLOT_COUNT)].replace(builtin).is_some() {
            (table, seed, index) = ([None; SLOT_COUNT], seed.wrapping_mul(SEED_MULTIPLIER), 0);
        }
    }
    (table, seed)
};

impl Builtin {
    #[inline(always)]
    pub fn from_token(name: PackedToken) -> Option<Self> {
        let slot = name.get_slot(BUILTINS_BY_NAME.1, SLOT_COUNT);
        (const { &BUILTINS_BY_NAME.0 })[slot].filter(|builtin| builtin.token() == name)
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("command names are ASCII")
    }

    #[inline]
    pub fn get_layout(self) -> Option<Layout> {
        if let Role::Ttl(layout) = self.role() { Some(layout) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_found_by_its_whole_name_in_any_case() {
        for &builtin in Builtin::ALL {
            let find_builtin =
                |text: String| Builtin::from_token(PackedToken::new(text.as_bytes()));
            assert_eq!(find_builtin(builtin.name().to_lowercase()), Some(builtin));
            assert_eq!(find_builtin(format!("{}_RO", builtin.name())), None);
        }
    }
}
