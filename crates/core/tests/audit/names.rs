//! Generates key names from templates such as `user:<n>:cart`.

use fastrand::Rng;

const HEX_DIGITS: &str = "0123456789abcdef";
const LOWERCASE_LETTERS: &str = "abcdefghijklmnopqrstuvwxyz";
const BASE36: &str = "0123456789abcdefghijklmnopqrstuvwxyz";
const BASE62: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const CROCKFORD: &str = "0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const FIRST_NAMES: &str = "ann bob carla dmitri elena farid grace hiro ines jamal kofi lena mateo \
    nadia omar priya quinn rosa sven tariq uma viktor wei ximena yusuf zoe amir bianca chen dara";
const LAST_NAMES: &str = "smith garcia kim novak okafor rossi silva tanaka weber haddad ivanov \
    jones khan lopez meyer nguyen olsen patel reyes singh torres usman vogel wang young zhang";
pub const WORDS: &str = "apple bridge candle desert engine forest garden harbor island jungle \
    kettle ladder meadow needle orange pencil quartz river saddle temple valley window yellow zebra";

/// The id formats of [`generate_name`] that have many distinct values.
pub const ID_FORMATS: [&str; 31] = [
    "n",
    "big",
    "padded",
    "md5",
    "sha1",
    "MD5",
    "hex8",
    "hex6",
    "objectid",
    "uuid",
    "UUID",
    "ulid",
    "base64url",
    "base64",
    "nanoid",
    "base62",
    "base36",
    "code",
    "date",
    "time",
    "ip",
    "anyip",
    "mac",
    "email",
    "letters",
    "name",
    "fullname",
    "slug",
    "url",
    "phone",
    "cjk",
];

/// Returns the name of a family's key at `index`. A `java ` prefix applies Java serialization.
pub fn generate_name(template: &[u8], index: usize, rng: &mut Rng) -> Vec<u8> {
    let mut parts = template.split(|byte| b"<>".contains(byte));
    let mut name = parts.next().unwrap().to_vec();
    while let Some(id_format) = parts.next() {
        match str::from_utf8(id_format).unwrap() {
            "raw16" => name.extend(rng.u128(..).to_be_bytes()),
            "raw8" => name.extend((index as u64).to_be_bytes()),
            id_format => name.extend(generate_id(id_format, index, rng).bytes()),
        }
        name.extend(parts.next().unwrap());
    }
    match name.strip_prefix(b"java ") {
        Some(text) => [b"\xac\xed\x00\x05t", &(text.len() as u16).to_be_bytes()[..], text].concat(),
        None => name,
    }
}

pub fn choose_word<'a>(words: &'a str, rng: &mut Rng) -> &'a str {
    rng.choice(words.split(' ').collect::<Vec<_>>()).unwrap()
}

fn generate_string(alphabet: &str, len: usize, rng: &mut Rng) -> String {
    (0..len).map(|_| char::from(*rng.choice(alphabet.as_bytes()).unwrap())).collect()
}

fn generate_id(id_format: &str, index: usize, rng: &mut Rng) -> String {
    let mut expand_template =
        |template: &str| String::from_utf8(generate_name(template.as_bytes(), index, rng)).unwrap();
    match id_format {
        "MD5" => expand_template("<md5>").to_uppercase(),
        "UUID" => expand_template("<uuid>").to_uppercase(),
        "email" => expand_template(
            ["<first>.<last><1-99>@<host>", "<letters>@<host>", "<first>+<n>@<host>"][index % 3],
        ),
        "name" => {
            expand_template(["<first><1-999>", "<first>_<last>", "<first>.<last><1-99>"][index % 3])
        }
        "fullname" => expand_template("<first>.<last>"),
        "slug" => {
            expand_template(["<word>-<word>-<word>", "<word>-<word>-<word>-<word>"][index % 2])
        }
        "url" => expand_template(
            ["https://<host>/<word>/<n>", "https://<host>/<slug>?page=<1-9>"][index % 2],
        ),
        "path" => expand_template(
            ["/<word>/<n>", "/<word>/<word>/<slug>", "/<word>?q=<letters>"][index % 3],
        ),
        "ip" => expand_template("<1-223>.<0-255>.<0-255>.<1-254>"),
        "anyip" if index.is_multiple_of(4) => {
            format!("2001:db8:{:x}::{:x}", rng.u16(..), rng.u16(..))
        }
        "anyip" => expand_template("<ip>"),
        "time" => {
            format!(
                "{}T{}:{:02}Z",
                expand_template("<date>"),
                expand_template("<HH-MM>").replace('-', ":"),
                index % 60
            )
        }
        "n" => (index + 1).to_string(),
        "big" => rng.u64(1 << 59..1 << 62).to_string(),
        "padded" => format!("{index:07}"),
        "md5" => generate_string(HEX_DIGITS, 32, rng),
        "5md5" => generate_string(HEX_DIGITS, 32, &mut Rng::with_seed(index as u64 % 5)),
        "unpadded_hex" => format!("{:x}", rng.u64(..)),
        "sha1" => generate_string(HEX_DIGITS, 40, rng),
        "hex8" => generate_string(HEX_DIGITS, 8, rng),
        "hex6" => generate_string(HEX_DIGITS, 6, rng),
        "objectid" => format!("{:08x}9f1c2ab37e{index:06x}", 0x65a0_0000 + index * 50),
        "uuid" => [8, 4, 4, 4, 12].map(|len| generate_string(HEX_DIGITS, len, rng)).join("-"),
        "ulid" => format!("01HQ{}", generate_string(CROCKFORD, 22, rng)),
        "base64url" => generate_string(&format!("{BASE62}-_"), 32, rng),
        "base64" => generate_string(&format!("{BASE62}+/"), 22, rng) + "==",
        "nanoid" => generate_string(&format!("{BASE62}-_"), 21, rng),
        "base62" => generate_string(BASE62, 10, rng),
        "base36" => generate_string(BASE36, 32, rng),
        "code" => generate_string(BASE36, 6, rng).to_uppercase(),
        "date" => {
            format!("{}-{:02}-{:02}", 2015 + index / 336, index / 28 % 12 + 1, index % 28 + 1)
        }
        "pastdate" => format!("2025-{:02}-{:02}", rng.u8(1..=11), rng.u8(1..=28)),
        "epoch" => (1_760_000_400 - 3_600 * index).to_string(),
        "HH-MM" => format!("{:02}-{:02}", index / 5 / 60 % 24, index / 5 % 60),
        "mac" => [2; 6].map(|len| generate_string(HEX_DIGITS, len, rng)).join(":"),
        "letters" => generate_string(LOWERCASE_LETTERS, rng.usize(4..12), rng),
        "phone" => format!("+44{}", rng.u64(7_000_000_000..8_000_000_000)),
        "cjk" => (0..rng.usize(2..5)).map(|_| rng.char('\u{4e00}'..'\u{9fa0}')).collect(),
        "month" => choose_word("Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec", rng).into(),
        "tld" => choose_word("com org net io de", rng).into(),
        "first" => choose_word(FIRST_NAMES, rng).into(),
        "last" => choose_word(LAST_NAMES, rng).into(),
        "word" => choose_word(WORDS, rng).into(),
        "nth" => WORDS.split(' ').cycle().nth(index % 24).unwrap().into(),
        "host" => {
            choose_word("example.com mail.example.org example.net shop.example.co.uk", rng).into()
        }
        range => {
            let (min, max) = range.split_once('-').expect(range);
            rng.u32(min.parse::<u32>().unwrap()..=max.parse().unwrap()).to_string()
        }
    }
}
