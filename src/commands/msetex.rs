//! `MSETEX`: sets several strings with one expiry, all or none.

use safestr_core::syntax::options::find_msetex_pairs;

use super::conditional_set::set_all_keys;
use super::prelude::*;

pub struct MSetEx;

impl Command for MSetEx {
    const SPEC: Spec = Spec {
        name: "msetex",
        summary: c"Sets several strings with one expiry, all of them or none.",
        complexity: c"O(N) in the number of keys.",
        arity: -4,
        keys: KeySpec::Counted(find_keys),
        args: &[
            Arg::new_integer(c"numkeys"),
            Arg::new_block(c"data", &[Arg::KEY, VALUE]).repeated(),
            Arg::new_one_of(c"condition", &[NX, XX]).optional(),
            SET_EXPIRATION,
        ],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        let pairs = find_msetex_pairs(args)?;
        ctx.check_acl(Self::SPEC.name, Builtin::MSet, &args[pairs.clone()])?;
        let options = Options::parse(args, pairs.end, Grammar::MSetEx)?;
        let expiry = options.resolve_expiry(args, Self::SPEC.name, get_time)?;
        let write = Write { command: Builtin::MSetEx, key_range: pairs, options, expiry };
        check_write(ctx, &write, args)?;
        Ok(Reply::Integer(set_all_keys(ctx, args, &write)?.into()))
    }
}

fn find_keys(args: Argv) -> Option<(KeyIndexes, KeyAccess)> {
    Some((find_msetex_pairs(args).ok()?.step_by(2), KeyAccess::Overwrite))
}
