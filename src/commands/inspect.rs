//! `STR.INSPECT`: describes a key's storage and TTL, without counting as an access.

use safestr_core::types::{KeyState, KeyTypeSet};

use super::prelude::*;

pub struct Inspect;

impl Command for Inspect {
    const SPEC: Spec = Spec {
        name: "str.inspect",
        summary: c"Describes a key: its encoding, size and TTL, and its rule and verdict.",
        flags: "readonly",
        categories: c"read keyspace slow",
        keys: KeySpec::First(KeyAccess::Metadata),
        args: &[Arg::KEY],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let name = args[1];
        let encoding_args = [static_str!(ctx, "ENCODING"), name];
        ctx.check_acl(Self::SPEC.name, Builtin::Object, &encoding_args)?;

        // Unlike the API, `TYPE` names module types and hides a replica's expired keys.
        let type_name = ctx.call_local(Builtin::Type, &[name])?;
        let has_key = type_name.as_ref() != b"none";
        let key = if has_key { ctx.open_key(name, OpenMode::NoEffects) } else { None };
        let length = key.map(|key| key.get_length());
        let (db, policy) = (ctx.get_db(), get_policy(ctx)?);
        let rule = policy.find_rule(db, name.as_bytes());
        let types = rule.map_or(KeyTypeSet::NONE, |rule| rule.settings.types);
        let key = length.and_then(|_| ctx.get_key_with_fields(db, name, types));
        let state = key.map(|key| key.get_state(ctx.get_time()));
        let usage_args = [static_str!(ctx, "USAGE"), name];
        let mut query_server = |command, args: &[_]| match state {
            Some(_) => ctx.call_local(command, args).map(Reply::Forwarded),
            None => Ok(Reply::Nil),
        };
        let (ttl_class, pttl) = match state {
            None => ("missing", -2),
            Some(KeyState { ttl: None, .. }) => ("persistent", -1),
            Some(KeyState { ttl: Some(ttl), .. }) => ("expiring", ttl),
        };
        let verdict = rule.map_or("no-rule", |rule| rule.settings.evaluate_key(state).name());
        Ok(Reply::Map(vec![
            ("type", Reply::from_bytes(type_name)),
            ("encoding", query_server(Builtin::Object, &encoding_args)?),
            ("length", Reply::from_count(length.unwrap_or(0))),
            ("memory", query_server(Builtin::Memory, &usage_args)?),
            ("ttl-class", Reply::from_bytes(ttl_class)),
            ("pttl", Reply::Integer(pttl)),
            ("rule", Reply::from_optional_bytes(rule.map(|rule| &rule.pattern))),
            ("mode", Reply::from_optional_bytes(rule.map(|rule| rule.settings.mode.name()))),
            ("verdict", Reply::from_bytes(verdict)),
        ]))
    }
}
