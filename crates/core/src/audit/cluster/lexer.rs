//! Recognizes words and ids within one name. Each `scan_` function returns the length of the match
//! at the start of `text`.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::audit::thresholds::*;

/// If two formats match, the earlier one takes precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum IdFormat {
    Uuid,
    /// IPv4, IPv6 or MAC.
    Address,
    Email,
    Url,
    Number,
    Hex,
    /// Random letters and digits, as in base64 or a ULID.
    Token,
    /// Words that vary between keys, such as user names.
    Text,
    /// One byte of a binary id or of a length prefix.
    Byte,
    /// The remainder of a name with too many ids.
    Remainder,
}

/// The last words of typical names for an id counter, and for other keys that describe many keys.
const COUNTER_WORDS: &[&str] = &["counter", "id", "ids", "next", "seq", "sequence", "serial"];
#[rustfmt::skip]
const METADATA_WORDS: &[&str] = &[
    "all", "config", "count", "counters", "cursor", "default", "defaults", "epoch", "flags", "global",
    "hits", "idx", "index", "last", "latest", "leader", "likes", "lock", "mapping", "meta",
    "metadata", "mutex", "offset", "options", "prototype", "registry", "rules", "salt", "schema",
    "secret", "settings", "stats", "template", "templates", "total", "version", "views", "visits",
];
const TOP_LEVEL_DOMAINS: &[&str] = &["com", "org", "net", "edu", "gov", "info", "dev", "test"];
const MONTHS: &[&str] =
    &["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

pub fn scan_while(text: &[u8], predicate: impl Fn(&u8) -> bool) -> usize {
    text.iter().position(|byte| !predicate(byte)).unwrap_or(text.len())
}

pub fn scan_digits(text: &[u8]) -> usize {
    scan_while(text, u8::is_ascii_digit)
}

/// Scans the ASCII bytes that satisfy `predicate`, and all non-ASCII UTF-8 characters.
fn scan_characters(text: &[u8], predicate: impl Fn(&u8) -> bool) -> usize {
    let mut len = 0;
    loop {
        len += scan_while(&text[len..], &predicate);
        let char_len = text.get(len).map_or(0, |byte| byte.leading_ones() as usize);
        match text.get(len..len + char_len) {
            Some(bytes) if char_len > 0 && str::from_utf8(bytes).is_ok() => len += char_len,
            _ => return len,
        }
    }
}

pub fn scan_word(text: &[u8]) -> usize {
    scan_characters(text, u8::is_ascii_alphabetic)
}

/// A run is a sequence of letters and digits.
pub fn scan_run(text: &[u8]) -> usize {
    scan_characters(text, u8::is_ascii_alphanumeric)
}

/// A field ends at a separator that ids rarely contain.
pub fn scan_field(text: &[u8]) -> usize {
    scan_while(text, |byte| !byte.is_ascii_control() && !b":|{}".contains(byte))
}

pub fn contains_letter(text: &[u8]) -> bool {
    (0..text.len()).any(|offset| scan_word(&text[offset..]) > 0)
}

/// Yields each word that follows a separator, including that separator, with its offset.
pub fn iter_separated_words(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let is_separator =
        |&offset: &usize| text[offset].is_ascii_punctuation() || text[offset] == b' ';
    (1..text.len()).filter(is_separator).filter_map(|offset| {
        let remainder = &text[offset + 1..];
        let len = scan_word(remainder);
        let is_word = len > 0 && !is_id(&remainder[..scan_run(remainder)]);
        is_word.then(|| (offset, &text[offset..=offset + len]))
    })
}

/// Whether `run` is hexadecimal, and not a word with a number such as `db1` or `feed2024`.
pub fn is_hex(run: &[u8]) -> bool {
    run.iter().all(u8::is_ascii_hexdigit) && has_letter_after_digit(run)
}

pub fn has_letter_after_digit(run: &[u8]) -> bool {
    run.windows(2).any(|pair| pair[0].is_ascii_digit() && pair[1].is_ascii_alphabetic())
}

/// Whether `run` alternates between digits, lowercase and uppercase more often than words do.
pub fn is_random(run: &[u8]) -> bool {
    let iter_byte_pairs = || run.iter().zip(run.iter().skip(1));
    let digit_changes = iter_byte_pairs()
        .filter(|(byte, next_byte)| byte.is_ascii_digit() != next_byte.is_ascii_digit());
    let case_changes = iter_byte_pairs()
        .filter(|(byte, next_byte)| byte.is_ascii_lowercase() && next_byte.is_ascii_uppercase());
    let uppercase_count = run.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    let counts_case = MAX_LENGTH_TO_UPPERCASE_RATIO * uppercase_count >= run.len();
    let change_count = digit_changes.count() + if counts_case { case_changes.count() } else { 0 };
    run.is_ascii() && change_count >= MIN_CLASS_TRANSITIONS
}

/// Whether `run` is an id in any context.
pub fn is_id(run: &[u8]) -> bool {
    scan_digits(run) > 0 || is_hex(run) || is_random(run)
}

pub fn is_lowercase_name(value: &[u8]) -> bool {
    value.iter().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_punctuation())
}

/// Matches names such as `counter`, `next_id` and `lastId`.
pub fn is_counter_name(value: &[u8]) -> bool {
    find_last_word(value).is_some_and(|word| contains_word(COUNTER_WORDS, word))
}

/// Matches counter names, and names such as `index` and `schema_version`.
pub fn is_metadata_name(value: &[u8]) -> bool {
    find_last_word(value).is_some_and(|word| {
        contains_word(COUNTER_WORDS, word) || contains_word(METADATA_WORDS, word)
    })
}

pub fn is_top_level_domain(label: &[u8]) -> bool {
    label.len() == 2 || contains_word(TOP_LEVEL_DOMAINS, label)
}

pub fn is_month(word: &[u8]) -> bool {
    word.get(..3).is_some_and(|abbreviation| contains_word(MONTHS, abbreviation))
}

fn contains_word(words: &[&str], word: &[u8]) -> bool {
    words.iter().any(|candidate| word.eq_ignore_ascii_case(candidate.as_bytes()))
}

/// Returns the last word of a short snake_case or camelCase name without digits.
fn find_last_word(value: &[u8]) -> Option<&[u8]> {
    if value.len() > MAX_METADATA_NAME_LEN || value.iter().any(u8::is_ascii_digit) {
        return None;
    }
    let value = &value[..=value.iter().rposition(u8::is_ascii_alphabetic)?];
    let is_boundary = |pair: &[u8]| {
        pair[0].is_ascii_punctuation()
            || pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
    };
    let word_offset = value.windows(2).rposition(is_boundary).map_or(0, |offset| offset + 1);
    let is_mixed_case = value[..word_offset].iter().skip(1).any(u8::is_ascii_uppercase)
        && value.iter().any(u8::is_ascii_lowercase);
    (!is_mixed_case).then_some(&value[word_offset..])
}

/// In `layout`, `x` is a hex digit and any other byte is a literal.
#[inline(always)]
fn scan_layout<const N: usize>(text: &[u8], layout: &[u8; N]) -> Option<usize> {
    let is_match = |(byte, expected): (&u8, &u8)| {
        if *expected == b'x' { byte.is_ascii_hexdigit() } else { byte == expected }
    };
    // Without an early exit, the loop compiles to a few vector instructions.
    let matches = text.first_chunk::<N>()?.iter().zip(layout).map(is_match);
    matches.fold(true, |all_match, byte_matches| all_match & byte_matches).then_some(N)
}

pub fn scan_uuid(text: &[u8]) -> Option<usize> {
    scan_layout(text, b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx")
}

pub fn scan_address(text: &[u8]) -> Option<usize> {
    let mac_len =
        scan_layout(text, b"xx:xx:xx:xx:xx:xx").or_else(|| scan_layout(text, b"xx-xx-xx-xx-xx-xx"));
    scan_ipv4(text)
        .or(mac_len.filter(|&len| scan_run(&text[len..]) == 0))
        .or_else(|| scan_ipv6(text))
}

fn scan_ipv4(text: &[u8]) -> Option<usize> {
    let mut len = scan_digits(text);
    for _ in 0..3 {
        len += 1 + scan_digits(text[len..].strip_prefix(b".")?);
    }
    str::from_utf8(&text[..len]).ok()?.parse::<Ipv4Addr>().ok().map(|_| len)
}

fn scan_ipv6(text: &[u8]) -> Option<usize> {
    // `feed::12` is a valid address, but more likely a cache name and an id.
    let has_numeric_group = text.get(4) == Some(&b':') && text[..4].iter().any(u8::is_ascii_digit);
    if !has_numeric_group && !text.starts_with(b"::ffff:") {
        return None;
    }
    let max_len = scan_while(text, |byte| byte.is_ascii_hexdigit() || b":.".contains(byte)).min(45);
    let is_address = |&len: &usize| {
        scan_run(&text[len..]) == 0
            && str::from_utf8(&text[..len]).is_ok_and(|text| text.parse::<Ipv6Addr>().is_ok())
    };
    let len = (6..=max_len).rfind(is_address)?;
    // `feed` is the one common word that is also a valid last group.
    text[..len].strip_suffix(b":feed").map(<[u8]>::len).filter(is_address).or(Some(len))
}

pub fn scan_email(text: &[u8]) -> Option<usize> {
    let is_local_byte =
        |byte: &u8| byte.is_ascii_alphanumeric() || *byte > 127 || b"._%+'-".contains(byte);
    let local_len = scan_while(text, is_local_byte);
    let domain = text[local_len..].strip_prefix(b"@").filter(|_| scan_run(text) > 0)?;
    Some(local_len + 1 + scan_host(domain)?)
}

/// A host name ends at its last common top-level domain, since a literal may follow after a dot.
fn scan_host(text: &[u8]) -> Option<usize> {
    let text =
        &text[..scan_while(text, |byte| byte.is_ascii_alphanumeric() || b".-".contains(byte))];
    let find_domain_end = |offset: usize| {
        let label_len = scan_run(text[offset..].strip_prefix(b".")?);
        is_top_level_domain(&text[offset + 1..][..label_len]).then_some(offset + 1 + label_len)
    };
    (1..text.len()).rev().find_map(find_domain_end).or(text.contains(&b'.').then_some(text.len()))
}

/// Whether `text` starts with a URL. Without a scheme, `prefix` must end in a colon.
pub fn is_url_start(prefix: &[u8], text: &[u8]) -> bool {
    let (scheme, remainder) = text.split_at(scan_word(text));
    let has_scheme = matches!(scheme, b"http" | b"https" | b"ws" | b"wss")
        && (remainder.starts_with(b"://") || remainder.starts_with(b"%3A"));
    let has_path = || text[scan_host(text).unwrap_or(0)..].starts_with(b"/");
    has_scheme || prefix.ends_with(b":") && has_path() && !text.starts_with(b"//")
}

pub fn scan_url(text: &[u8]) -> Option<usize> {
    Some(scan_url_bytes(text)).filter(|&len| text[..len].iter().any(|byte| b"/%".contains(byte)))
}

/// Scans the bytes that a URL may contain. A colon ends it, unless a host or a port follows.
pub fn scan_url_bytes(text: &[u8]) -> usize {
    let is_end = |&offset: &usize| !matches!(text[offset..], [b':', b'/' | b'0'..=b'9', ..]);
    let text = &text[..memchr::memchr3(b'|', b' ', b'}', text).unwrap_or(text.len())];
    memchr::memchr_iter(b':', text).find(is_end).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scanners_stop_at_the_end_of_the_id() {
        for (scan_id, id, suffix) in [
            (scan_address as fn(&[u8]) -> _, "10.0.0.1", ".hits"),
            (scan_address, "2001:db8::8a2e:7334", ":count"),
            (scan_address, "0a:1b:2c:3d:4e:5f", ":seen"),
            (scan_address, "", "feed::12"),
            (scan_email, "a.b+c@mail.example.com", ".code"),
            (scan_email, "a@shop.co.uk", "-cart"),
            (scan_email, "", "worker@host"),
            (scan_url, "https://a.org:8080/b?c=d", ":etag"),
            (scan_url, "", "counter"),
        ] {
            let name = format!("{id}{suffix}");
            assert_eq!(scan_id(name.as_bytes()).unwrap_or(0), id.len(), "{name}");
        }
    }

    #[test]
    fn words_and_metadata_names_are_distinguished_from_ids() {
        for word in ["oauth2", "i18n", "getUserById", "db1", "facade", "base64", "größe"] {
            assert!(!is_id(word.as_bytes()), "{word}");
        }
        for name in ["next_id", "lastId", "counter", "__seq__", "ID_SEQ"] {
            assert!(is_metadata_name(name.as_bytes()), "{name}");
        }
        for name in ["david", "xQzRaId", "", "_"] {
            assert!(!is_metadata_name(name.as_bytes()), "{name}");
        }
    }
}
