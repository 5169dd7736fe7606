//! Command sequences that lose a TTL, and the execution contexts to run them in.

use safestr_testkit::*;

/// Commands that leave `k:1` without a TTL or over `max`. `!` marks the command that `reject`
/// refuses. `PXAT 1` simulates a key that has just expired.
const NO_TTL_CASES: &[&str] = &[
    "SET k:1 a EX 300; !SET k:1 b",
    "SET k:1 a EX 300; !SET k:1 b XX GET",
    "SET k:1 a EX 300; !SET k:1 b IFEQ a",
    "SET k:1 a EX 300; !SET k:1 b IFDNE 0000000000000000",
    "SET k:1 a EX 300; !GETSET k:1 b",
    "!SET k:1 a NX",
    "!SET k:1 a NX GET",
    "!SETNX k:1 a",
    "!MSET other b k:1 a",
    "!MSETNX k:1 a other b",
    "!MSETEX 2 other b k:1 a NX",
    "SET k:1 a EX 300; !PERSIST k:1",
    "SET k:1 a EX 300; !GETEX k:1 persist",
    "SET k:1 1 EX 300; !INCREX k:1 PERSIST",
    "HSET k:1 f v; EXPIRE k:1 300; !PERSIST k:1",
    "SET k:1 5 PXAT 1; DECR k:1",
    "SET k:1 a PXAT 1; SET k:1 b KEEPTTL",
    "MSETEX 1 k:1 a KEEPTTL",
    "INCREX k:1",
    "INCRBYFLOAT k:1 0.5",
    "SETRANGE k:1 3 a",
    "SETBIT k:1 3 1",
    "PFADD k:1 a",
    "EXPIRE k:1 300; HSET k:1 f v",
    "XADD k:1 1-1 f v",
    "XGROUP CREATE k:1 g $ MKSTREAM",
    "APPEND tmp x; RENAME tmp k:1",
    "APPEND tmp x; SET k:1 a EX 300; COPY tmp k:1 REPLACE",
    "SELECT 1; SET tmp x; COPY tmp k:1 DB 0; SELECT 0",
    "SELECT 1; APPEND k:1 x; MOVE k:1 0; SELECT 0",
    r#"RESTORE k:1 0 "\x00\xc0\x0a\x09\x00\xbe\x6d\x06\x89\x5a\x28\x00\x0a""#,
    "SADD k:1 y; EXPIRE k:1 300; SADD src x; SUNIONSTORE k:1 src",
    "SET k:1 a EX 300; RPUSH src 1; SORT src STORE k:1",
    "SET k:1 a EX 300; SET src x; BITOP NOT k:1 src",
    "RPUSH src x; LMOVE src k:1 LEFT LEFT",
];
const OVER_MAX_CASES: &[&str] = &[
    "!SETEX k:1 1800000000 v",
    "!PSETEX k:1 86500000 v",
    "!SET k:1 v EX 3600000",
    "SET k:1 v EX 9; !SET k:1 v EX 3600000",
    "SET k:1 v EX 9; !SET k:1 w EX 3600000 IFNE x",
    "SET k:1 v EX 9; !MSETEX 1 k:1 1 EX 3600000",
    "!SET k:1 v EXAT 99999999999 IFNE x",
    "!MSETEX 2 other v k:1 v EX 3600000",
    "!INCREX k:1 EX 3600000",
    "SET k:1 v EX 9; !GETEX k:1 EX 3600000",
    "SET k:1 v EX 9; !EXPIRE k:1 3600000",
    "SET k:1 v EX 9; !PEXPIRE k:1 3600000000",
    "SET k:1 v EX 9; !EXPIREAT k:1 99999999999",
    "SADD k:1 v; EXPIRE k:1 9; !PEXPIREAT k:1 99999999999000",
    "SET tmp v EX 3600000; RENAME tmp k:1",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExecutionContext {
    Direct,
    Transaction,
    Script,
    Function,
}

/// Each case, with the TTL in seconds that `ttl 10m max 1d` gives to `k:1`.
pub fn list_ttl_loss_cases() -> impl Iterator<Item = (&'static str, i64)> {
    NO_TTL_CASES
        .iter()
        .map(|&case| (case, 600))
        .chain(OVER_MAX_CASES.iter().map(|&case| (case, 86_400)))
}

/// The expected outcome of the command that a case marks with `!`.
#[derive(Clone, Copy, PartialEq)]
pub enum MarkedOutcome {
    Accepted,
    Refused,
}

/// Returns the replies, except those of refused commands.
pub fn run_case(
    client: &mut Client,
    case: &str,
    context: ExecutionContext,
    marked_outcome: MarkedOutcome,
) -> Vec<Reply> {
    let commands: Vec<_> = case.split("; ").collect();
    let parse_command = |command: &str| split_args(command.trim_start_matches('!'));
    let format_lua_call = |command: &&str| {
        let escape_for_lua =
            |arg: Vec<u8>| arg.iter().map(|byte| format!("\\{byte}")).collect::<String>();
        let args: Vec<_> = parse_command(command)
            .into_iter()
            .map(|arg| format!("'{}'", escape_for_lua(arg)))
            .collect();
        format!("redis.call({})", args.join(","))
    };
    let lua_body = format!(
        "return {{{}}}",
        commands.iter().map(format_lua_call).collect::<Vec<_>>().join(",")
    );
    match context {
        ExecutionContext::Script => client.run_args(&["EVAL", &lua_body, "0"]).get_items(),
        ExecutionContext::Function => {
            let library =
                format!("#!lua name=lib\nredis.register_function('f', function() {lua_body} end)");
            assert!(!client.run_args(&["FUNCTION", "LOAD", "REPLACE", &library]).is_error());
            client.run_command("FCALL f 0").get_items()
        }
        ExecutionContext::Transaction => {
            client.assert_replies("MULTI");
            commands.iter().for_each(|command| {
                assert!(client.run_args(&parse_command(command)).matches_pattern("QUEUED"))
            });
            client.run_command("EXEC").get_items()
        }
        ExecutionContext::Direct => {
            let mut run_step = |command: &&str| {
                let initial_digest = client.run_command("DEBUG DIGEST");
                let reply = client.run_args(&parse_command(command));
                if marked_outcome == MarkedOutcome::Accepted || !command.starts_with('!') {
                    return Some(reply);
                }
                assert!(
                    reply.matches_pattern("-TTLPOLICY keys matching 'k:*' …"),
                    "{case}: {reply}"
                );
                assert_eq!(client.run_command("DEBUG DIGEST"), initial_digest, "{case}");
                None
            };
            commands.iter().filter_map(&mut run_step).collect()
        }
    }
}
