//! `SAFE.SCAN`: `SCAN`, for the keys that have no TTL.

use super::prelude::*;

pub struct Scan;

impl Command for Scan {
    const SPEC: Spec = Spec {
        name: "safe.scan",
        summary: c"Iterates over the names of the keys that have no TTL.",
        complexity: c"O(1) for each call, and O(N) in the number of keys for a whole iteration.",
        arity: -2,
        flags: "readonly",
        categories: c"read keyspace slow",
        args: &[
            Arg::new_integer(c"cursor"),
            MATCH,
            Arg::new_integer(c"count").with_token(c"COUNT").optional(),
            Arg::new_string(c"type").with_token(c"TYPE").optional(),
        ],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.check_acl(Self::SPEC.name, Builtin::Scan, &args[1..])?;
        let page = ctx.call_local(Builtin::Scan, &args[1..])?;
        let cursor = Reply::from_bytes(page.as_view().get_item(0).as_bytes());
        let names = page.as_view().get_item(1).iter_items().map(ReplyView::as_bytes);
        let (state, mut persistent_keys) = (ctx.get_state(), Vec::new());
        for name in names {
            match ctx.open_key(&OwnedStr::new(name), OpenMode::NoEffects).map(|key| key.get_ttl()) {
                // Once a `MULTI` or script has used a key, newer servers search only its slot.
                None if state.is_cluster && (state.is_in_exec || state.is_in_script) => {
                    return Err(Error::Usage(
                        "in a cluster, SAFE.SCAN cannot run in a MULTI or a script that names a key",
                    ));
                }
                Some(None) => persistent_keys.push(Reply::from_bytes(name)),
                _ => {}
            }
        }
        Ok(Reply::Array(vec![cursor, Reply::Array(persistent_keys)]))
    }
}
