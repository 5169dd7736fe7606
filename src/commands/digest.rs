//! `DIGEST`: the hash that `IFDEQ` and `IFDNE` compare.

use safestr_core::syntax::condition::compute_value_digest;

use super::prelude::*;

pub struct Digest;

impl Command for Digest {
    const SPEC: Spec = Spec {
        name: "digest",
        summary: c"Returns the 64-bit XXH3 digest of a string, in hex.",
        complexity: c"O(N) in the length of the value.",
        flags: "readonly fast",
        categories: c"read string fast",
        keys: KeySpec::First(KeyAccess::Read),
        args: &[Arg::KEY],
        ..Spec::DEFAULT
    };

    fn run(ctx: &mut Ctx, args: Argv) -> Result<Reply> {
        ctx.check_acl(Self::SPEC.name, Builtin::Get, &args[1..])?;
        let Some(key) = ctx.open_key(args[1], OpenMode::Read) else { return Ok(Reply::Nil) };
        if !key.is_string() {
            return Err(StringError::WrongType.into());
        }
        Ok(Reply::Digest(compute_value_digest(key.read_value()?.as_ref())))
    }
}
