//! Sends the same 50,000 random commands to Redis 8.8 and to the server under test with the module.

use std::time::Instant;

use fastrand::Rng;
use safestr_testkit::*;

const KEY_NAMES: &[&str] = &["a", "b", "c", "d"];
const INTEGER_ARGS: &[&str] = &[
    "0",
    "1",
    "-1",
    "5",
    "-20",
    "100",
    "9223372036854775807",
    "-9223372036854775808",
    "9223372036854775806",
];
const FLOAT_ARGS: &[&str] = &[
    "0.2", "5.1", "-0.1", "1e3", "1e30", "1e-20", "0x10", "1e4932", "-1e4932", "inf", "-inf", "-0",
    ".5",
];
const INVALID_NUMBERS: &[&str] = &[
    "",
    "abc",
    "Hello world",
    " 1",
    "1 ",
    "01",
    "+1",
    "nan",
    "1e5000",
    "9223372036854775808",
    "1\0",
    "nx",
    "get",
];
const DIGEST_ARGS: &[&str] =
    &["b6acb9d84a38ff74", "B6ACB9D84A38FF74", "2d06800538d394c2", "zzzzzzzzzzzzzzzz", "b6ac"];

const EXPIRE_CASES: [(&str, &str); 9] = [
    ("EXPIRE", "30000"),
    ("EXPIRE", "-1"),
    ("EXPIRE", "9223372036854776"),
    ("PEXPIRE", "40000000"),
    ("PEXPIRE", "9223372036854775807"),
    ("EXPIREAT", "4000000000"),
    ("EXPIREAT", "1"),
    ("PEXPIREAT", "4100000000499"),
    ("PEXPIREAT", "4200000000500"),
];

struct CommandGenerator {
    rng: Rng,
}

impl CommandGenerator {
    fn choose_argument(&mut self, choices: &[&str]) -> String {
        self.rng.choice(choices).unwrap().to_string()
    }

    fn generate_number(&mut self, likely_choices: &[&str]) -> String {
        let choices = self
            .rng
            .choice([
                likely_choices,
                likely_choices,
                likely_choices,
                likely_choices,
                likely_choices,
                INTEGER_ARGS,
                FLOAT_ARGS,
                INVALID_NUMBERS,
            ])
            .unwrap();
        self.choose_argument(choices)
    }

    fn generate_value(&mut self) -> String {
        match self.rng.u8(..10) {
            0 => self.choose_argument(&["x", "y"]).repeat(self.rng.choice([44, 45, 300]).unwrap()),
            1 | 2 => self.choose_argument(&["Hello world", ""]),
            _ => self.generate_number(&INTEGER_ARGS[..4]),
        }
    }

    /// An option and its operand. No TTL is short enough to expire on only one of the servers.
    fn generate_option(&mut self, names: &[&str]) -> Vec<String> {
        let name = self.choose_argument(names);
        let operand = match &*name {
            "EX" | "PX" | "EXAT" | "PXAT" if self.rng.u8(..8) == 0 => {
                Some(self.choose_argument(&[
                    "0",
                    "-5",
                    "x",
                    "1.5",
                    "",
                    "9223372036854775807",
                    "9223372036854776",
                ]))
            }
            "EX" => Some(self.choose_argument(&["10000", "50000"])),
            "PX" => Some(self.choose_argument(&["20000000", "70000000"])),
            "EXAT" => Some(self.choose_argument(&["1", "4000000000", "4100000000"])),
            "PXAT" => Some(self.choose_argument(&["1", "4200000000000"])),
            "IFEQ" | "IFNE" => Some(self.generate_value()),
            "IFDEQ" | "IFDNE" => Some(self.choose_argument(DIGEST_ARGS)),
            "BYINT" | "LBOUND" | "UBOUND" => Some(self.generate_number(INTEGER_ARGS)),
            "BYFLOAT" => Some(self.generate_number(FLOAT_ARGS)),
            _ => None,
        };
        let name = match self.rng.u8(..40) {
            0..10 => name.to_lowercase(),
            10 => name + "\0tail",
            _ => name,
        };
        [name].into_iter().chain(operand.filter(|_| self.rng.u8(..50) > 0)).collect()
    }

    /// At most one option from each group, in random order, and occasionally an invalid one.
    fn generate_options(&mut self, groups: &[&[&str]]) -> Vec<String> {
        let mut options = Vec::new();
        for group in groups {
            if self.rng.bool() {
                options.push(self.generate_option(group));
            }
        }
        if self.rng.u8(..6) == 0 {
            options.push(self.generate_option(
                &[&groups.concat()[..], &["PERSIST", "KEEPTTL", "GET", "BOGUS"]].concat(),
            ));
        }
        self.rng.shuffle(&mut options);
        options.concat()
    }

    fn generate_command(&mut self) -> Vec<String> {
        const COMPARISON_OPTIONS: &[&str] = &["IFEQ", "IFNE", "IFDEQ", "IFDNE"];
        const EXPIRY_OPTIONS: &[&str] = &["EX", "PX", "EXAT", "PXAT", "KEEPTTL"];
        let key = self.choose_argument(KEY_NAMES);
        let mut command = match self.rng.u8(..23) {
            0..6 => {
                let conditions = [COMPARISON_OPTIONS, COMPARISON_OPTIONS, &["NX", "XX"]].concat();
                [
                    vec!["SET".into(), key, self.generate_value()],
                    self.generate_options(&[&conditions, &["GET"], EXPIRY_OPTIONS]),
                ]
                .concat()
            }
            6..8 => {
                [vec!["DELEX".into(), key], self.generate_options(&[COMPARISON_OPTIONS])].concat()
            }
            8 => vec!["DIGEST".into(), key],
            9..11 => {
                let pair_count = self.rng.usize(1..4);
                let numkeys = if self.rng.u8(..10) == 0 {
                    self.generate_number(INTEGER_ARGS)
                } else {
                    pair_count.to_string()
                };
                let pairs = (0..pair_count)
                    .flat_map(|_| [self.choose_argument(KEY_NAMES), self.generate_value()])
                    .collect();
                [
                    vec!["MSETEX".into(), numkeys],
                    pairs,
                    self.generate_options(&[&["NX", "XX"], EXPIRY_OPTIONS]),
                ]
                .concat()
            }
            11..18 => {
                let expiry_options = ["EX", "PX", "EXAT", "PXAT", "PERSIST"];
                let groups: [&[_]; 6] = [
                    &["BYINT", "BYFLOAT"],
                    &["LBOUND"],
                    &["UBOUND"],
                    &["SATURATE"],
                    &expiry_options,
                    &["ENX", "EX"],
                ];
                let group_count = self.rng.usize(2..=6);
                [vec!["INCREX".into(), key], self.generate_options(&groups[..group_count])].concat()
            }
            18 => vec!["SET".into(), key, self.generate_number(INTEGER_ARGS)],
            19 | 20 => {
                // `GT` and `LT` get no relative time, since the result would depend on timing.
                let (name, expiry) = *self.rng.choice(&EXPIRE_CASES).unwrap();
                let expiry = if self.rng.u8(..8) == 0 {
                    self.choose_argument(INVALID_NUMBERS)
                } else {
                    expiry.into()
                };
                let mut options = self.generate_options(&[&["GT", "LT"], &["NX", "XX", "XX"]]);
                if !name.ends_with("AT") || options.is_empty() {
                    options = vec![self.choose_argument(&["NX", "XX"])];
                }
                [vec![name.into(), key, expiry], options].concat()
            }
            21 => vec![self.choose_argument(&["EXPIRETIME", "PEXPIRETIME"]), key],
            _ => vec!["SADD".into(), key, "member".into()],
        };
        if self.rng.u8(..100) == 0 {
            command.truncate(self.rng.usize(1..=command.len()));
        }
        command
    }
}

/// Whether `command` triggers one of Redis 8.8's two bugs, or the server implements it differently.
fn is_command_excluded(command: &[String], backported_forms: &str) -> bool {
    let normalize_token = |arg: &String| arg.split('\0').next().unwrap().to_uppercase();
    let name = command[0].to_lowercase();
    if name.contains("expire") {
        // Redis 6.2's native `EXPIRE`, without an option, has different error messages.
        return command.len() < 4
            && !name.ends_with("time")
            && get_server_version().redis_version < (7, 0);
    }
    if name != "set" {
        return name != "sadd"
            && !backported_forms.contains(&name)
            && get_server_version().valkey_version.is_some();
    }
    let (mut conditions, mut has_get_option, mut has_short_digest, mut has_expiry) =
        (Vec::new(), false, false, false);
    let mut options = command.iter().skip(3);
    while let Some(option) = options.next().map(normalize_token) {
        match &*option {
            "GET" => has_get_option = true,
            "NX" | "XX" => conditions.push(option),
            "EX" | "PX" | "EXAT" | "PXAT" => has_expiry = options.next().is_some(),
            "IFEQ" | "IFNE" | "IFDEQ" | "IFDNE" => {
                let operand = options.next();
                has_short_digest |=
                    option.starts_with("IFD") && operand.is_some_and(|digest| digest.len() != 16);
                conditions.push(option);
            }
            _ => {}
        }
    }
    // Valkey's native `IFEQ` may not be repeated.
    if get_server_version().valkey_version.is_none()
        || conditions.iter().any(|condition| condition != "IFEQ")
    {
        conditions.dedup();
    }
    let is_backported_form = conditions.iter().any(|condition| {
        backported_forms.contains(&format!("set-{}", condition.to_lowercase()))
            && (has_get_option || condition != "NX")
    });
    // Redis 6.2's native `SET` has a different expiry error, and checks `XX` before `GET`.
    let is_redis_6_2_form = get_server_version().redis_version < (7, 0)
        && !is_backported_form
        && (has_expiry || has_get_option);
    conditions.len() > 1 || (has_get_option && has_short_digest) || is_redis_6_2_form
}

/// Compares each key's value and TTL. The TTLs may differ by `tolerance_seconds`.
fn are_keys_equal(actual: &[Reply], expected: &[Reply], tolerance_seconds: u64) -> bool {
    actual.chunks(2).zip(expected.chunks(2)).all(|(actual, expected)| {
        let (ttl, expected_ttl) = (actual[1].as_integer(), expected[1].as_integer());
        let is_ttl_close =
            ttl.min(expected_ttl) > 0 && ttl.abs_diff(expected_ttl) <= tolerance_seconds;
        actual[0] == expected[0] && (ttl == expected_ttl || is_ttl_close)
    })
}

/// Only a deadline that comes from a relative time may differ. The absolute ones start with a 4.
fn is_deadline_close(actual: &Reply, expected: &Reply, tolerance: u64) -> bool {
    let is_relative_ttl = expected.as_integer() > 0 && !expected.to_string().starts_with('4');
    is_relative_ttl && actual.as_integer().abs_diff(expected.as_integer()) <= tolerance
}

fn assert_matches_reference(protocol: u8, seed: u64) {
    let (_reference, mut reference_client) =
        ServerBuilder::for_reference_server().start_and_connect();
    let (_server, mut client) = Server::start_with_rules("");
    let backported_forms = client.get_info_field("safestr", "safestr_backported").unwrap();
    let mut generator = CommandGenerator { rng: Rng::with_seed(seed) };
    let state_queries = KEY_NAMES
        .iter()
        .flat_map(|key| [split_args(&format!("GET {key}")), split_args(&format!("TTL {key}"))]);
    let state_queries: Vec<_> = state_queries.collect();
    [&mut client, &mut reference_client]
        .into_iter()
        .for_each(|client| _ = client.assert_replies(&format!("HELLO {protocol}")));

    // The servers run a batch one after the other, so their TTLs differ by at most its duration.
    let mut tolerance_seconds = 0;
    for _ in 0..500 {
        let commands = std::iter::repeat_with(|| generator.generate_command());
        let commands: Vec<_> = commands
            .filter(|command| !is_command_excluded(command, &backported_forms))
            .take(100)
            .collect();
        let append_state_queries = |command: &Vec<String>| {
            [command.iter().map(|arg| arg.clone().into_bytes()).collect()]
                .into_iter()
                .chain(state_queries.clone())
        };
        let batch: Vec<_> = commands.iter().flat_map(append_state_queries).collect();
        let start_time = Instant::now();
        let (actual, expected) =
            (client.run_pipeline(&batch), reference_client.run_pipeline(&batch));
        tolerance_seconds = tolerance_seconds.max(start_time.elapsed().as_secs() + 1);
        let steps =
            actual.chunks(1 + state_queries.len()).zip(expected.chunks(1 + state_queries.len()));
        let mut previous_state = &[][..];
        for (command, (actual, expected)) in commands.iter().zip(steps) {
            let is_deadline = command[0].ends_with("TIME") && !expected[0].is_error();
            let is_reply_equal = actual[0] == expected[0]
                || (is_deadline
                    && is_deadline_close(
                        &actual[0],
                        &expected[0],
                        tolerance_seconds * if command[0].starts_with('P') { 1_000 } else { 1 },
                    ));
            let is_result_equal =
                is_reply_equal && are_keys_equal(&actual[1..], &expected[1..], tolerance_seconds);
            assert!(
                is_result_equal,
                "{command:?} on {previous_state:?}\n  actual: {actual:?}\nexpected: {expected:?}"
            );
            previous_state = &expected[1..];
        }
    }
}

#[test]
#[ignore = "needs Redis 8.8 in SAFESTR_REFERENCE"]
fn random_commands_match_the_reference_in_resp2() {
    assert_matches_reference(2, 1);
}

#[test]
#[ignore = "needs Redis 8.8 in SAFESTR_REFERENCE"]
fn random_commands_match_the_reference_in_resp3() {
    assert_matches_reference(3, 2);
}
