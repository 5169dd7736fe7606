//! Policy text: the one format that the module stores, in redis.conf.

use std::collections::HashMap;
use std::iter::Peekable;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};

use super::duration;
use super::error::{PolicyError, QUOTED_LEN, QuotedToken, RuleError};
use super::rule::{MAX_PATTERN_LEN, MAX_RULES, Mode, Rule, Settings};
use crate::syntax::token::parse_integer;
use crate::types::{Db, KeyTypeSet};

/// The prefix of the output of [`encode_backslashes`]. No other valid policy starts with it.
const PERCENT_ENCODED_PREFIX: &[u8] = b"percent-encoded; ";
const BOM: &[u8] = "\u{feff}".as_bytes();
/// These tokens are options even before a mode. `db` and `renew` are not, since stored policies may
/// have them as patterns.
const RESERVED_OPTIONS: [&[u8]; 5] = [b"ttl", b"max", b"grace", b"type", b"sweep"];

/// Fails on the first invalid rule. A rule that is repeated with the same settings counts once.
pub fn parse_policy(text: &[u8]) -> Result<Vec<Rule>, PolicyError> {
    let StoredPolicy { rules, ambiguous_comment } = parse_stored_policy(text)?;
    ambiguous_comment.map_or(Ok(rules), Err)
}

/// Rules from a server's configuration, which must load in every release.
#[derive(Debug)]
pub struct StoredPolicy {
    pub rules: Vec<Rule>,
    /// The first ambiguous comment. Version 1 of the format allows one, so here it stays a comment.
    pub ambiguous_comment: Option<PolicyError>,
}

pub fn parse_stored_policy(text: &[u8]) -> Result<StoredPolicy, PolicyError> {
    let decoded_text = text
        .strip_prefix(PERCENT_ENCODED_PREFIX)
        .map(|text| percent_decode(text).collect::<Vec<_>>());
    let text = decoded_text.as_deref().unwrap_or(text);
    let mut rules = Vec::new();
    let mut seen_rules = HashMap::new();
    let (mut number, mut ambiguous_comment) = (0, None);
    // Joining two Windows files leaves a byte order mark at the start of a line.
    let lines = text.split(|byte| b"\r\n".contains(byte));
    for line in lines.map(|line| line.strip_prefix(BOM).unwrap_or(line)) {
        let (code, comment) = line.split_at(strip_comment(line).len());
        let mut last_pattern = None;
        for statement in code.split(|&byte| byte == b';') {
            let mut tokens = split_tokens(statement).peekable();
            while let Some(pattern) = tokens.next() {
                (number, last_pattern) = (number + 1, Some(pattern));
                let add_context = |error| create_rule_error(number, pattern, error);
                let rule = parse_rule(pattern, &mut tokens).map_err(add_context)?;
                let index_key = (rule.glob.clone(), rule.settings.db);
                match *seen_rules.entry(index_key).or_insert((number, rule.settings)) {
                    (first_number, _) if first_number == number => rules.push(rule),
                    (_, settings) if settings == rule.settings => {}
                    (first_number, _) => {
                        return Err(add_context(RuleError::Duplicate(first_number)));
                    }
                }
                if rules.len() > MAX_RULES {
                    return Err(PolicyError::TooManyRules);
                }
            }
        }
        if let Some((pattern, commented_rule)) = last_pattern.zip(find_rule_in_comment(comment)) {
            let error = RuleError::AmbiguousComment(QuotedToken::new(commented_rule));
            ambiguous_comment.get_or_insert(create_rule_error(number, pattern, error));
        }
    }
    Ok(StoredPolicy { rules, ambiguous_comment })
}

fn create_rule_error(number: usize, pattern: &[u8], error: RuleError) -> PolicyError {
    PolicyError::Rule { number, pattern: QuotedToken::new(pattern), error }
}

fn split_tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}

/// In one-line text, a comment would silently disable the rules after it, exemptions included.
fn find_rule_in_comment(comment: &[u8]) -> Option<&[u8]> {
    let is_rule = |text: &&[u8]| split_tokens(text).nth(1).and_then(Mode::parse_name).is_some();
    comment.split(|&byte| byte == b';').skip(1).find(is_rule).map(<[u8]>::trim_ascii)
}

/// Parses the arguments of `loadmodule`, so that they mean the same once `CONFIG REWRITE` has
/// written them back without their quotes.
pub fn parse_load_arguments(arguments: &[&[u8]]) -> Result<StoredPolicy, PolicyError> {
    for (index, argument) in arguments.iter().enumerate() {
        if argument.iter().any(|byte| b"\r\n\"'\0".contains(byte)) {
            return Err(PolicyError::UnsafeArgument(QuotedToken::new(argument)));
        }
        let was_quoted = argument.iter().any(u8::is_ascii_whitespace);
        if was_quoted && strip_comment(argument) != *argument && index + 1 < arguments.len() {
            return Err(PolicyError::CommentInArgument(QuotedToken::new(argument)));
        }
    }
    parse_stored_policy(&arguments.join(&b' '))
}

/// Formats one line that [`parse_policy`] parses to the same rules.
pub fn render_policy<'a>(rules: impl Iterator<Item = &'a Rule>) -> Vec<u8> {
    let render_rule =
        |rule: &Rule| [&rule.pattern, format!(" {}", rule.settings).as_bytes()].concat();
    rules.map(render_rule).collect::<Vec<_>>().join(&b"; "[..])
}

/// Encodes `text` without backslashes or double quotes, for a server that cannot save those.
pub fn encode_backslashes(text: Vec<u8>) -> Vec<u8> {
    const ENCODED_BYTES: &AsciiSet = &CONTROLS.add(b'\\').add(b'"').add(b'%');
    if !text.iter().any(|byte| b"\\\"".contains(byte)) {
        return text;
    }
    [PERCENT_ENCODED_PREFIX, percent_encode(&text, ENCODED_BYTES).to_string().as_bytes()].concat()
}

/// Joins the arguments of a command. A first argument that precedes a mode is a pattern whatever
/// its bytes, so the bytes that would split it or start a comment are escaped.
pub fn join_arguments(arguments: &[&[u8]]) -> Vec<u8> {
    let is_mode = |token: &[u8]| Mode::parse_name(token).is_some();
    let [pattern, mode, remaining_arguments @ ..] = arguments else { return arguments.concat() };
    if !is_mode(mode) || pattern.split(u8::is_ascii_whitespace).skip(1).any(is_mode) {
        return arguments.join(&b' ');
    }
    let (mut escaped_text, mut is_escaped) = (Vec::new(), false);
    for (offset, &byte) in pattern.iter().enumerate() {
        if byte.is_ascii_control() || b" ;".contains(&byte) || (offset, byte) == (0, b'#') {
            escaped_text.extend(&format!("\\x{byte:02x}").as_bytes()[usize::from(is_escaped)..]);
        } else {
            escaped_text.push(byte);
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    [&[&escaped_text[..], mode], remaining_arguments].concat().join(&b' ')
}

/// Pasted text may contain such characters, and one in an `exempt` pattern would silently disable
/// it.
fn is_invisible(character: char) -> bool {
    character.is_ascii_control()
        || (character.is_whitespace() && character != ' ')
        || matches!(character, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

fn check_visible_characters(token: &[u8]) -> Result<(), RuleError> {
    if token.contains(&0) {
        Err(RuleError::NulByte)
    } else if token.utf8_chunks().any(|chunk| chunk.valid().contains(is_invisible)) {
        Err(RuleError::InvisibleChar(QuotedToken::new(token)))
    } else {
        Ok(())
    }
}

fn strip_comment(line: &[u8]) -> &[u8] {
    let is_separator = |&byte: &u8| byte.is_ascii_whitespace() || byte == b';';
    let starts_token = |offset: usize| line[..offset].last().is_none_or(is_separator);
    let comment_start = memchr::memchr_iter(b'#', line).find(|&offset| starts_token(offset));
    &line[..comment_start.unwrap_or(line.len())]
}

fn parse_rule<'a>(
    pattern: &[u8],
    tokens: &mut Peekable<impl Iterator<Item = &'a [u8]> + Clone>,
) -> Result<Rule, RuleError> {
    if pattern.len() > MAX_PATTERN_LEN {
        return Err(RuleError::LongPattern);
    }
    check_visible_characters(pattern)?;
    let quotes = ["\"", "'", "`", "\u{201c}", "\u{2018}"];
    if quotes.iter().any(|quote| pattern.starts_with(quote.as_bytes())) {
        return Err(RuleError::QuotedPattern);
    }
    let token = tokens.next().ok_or(RuleError::NoMode)?;
    check_visible_characters(token)?;
    let mode =
        Mode::parse_name(token).ok_or_else(|| RuleError::UnknownMode(QuotedToken::new(token)))?;

    let mut settings = Settings::new(mode);
    let mut seen_options = Vec::new();
    while let Some(token) = tokens.peek().copied() {
        let option = token[..token.len().min(QUOTED_LEN)].to_ascii_lowercase();
        // Any other token that precedes a mode is the next rule's pattern.
        let precedes_mode = tokens.clone().nth(1).and_then(Mode::parse_name).is_some();
        if precedes_mode && !RESERVED_OPTIONS.contains(&&*option) {
            break;
        }
        tokens.next();
        check_visible_characters(token)?;
        if seen_options.contains(&option) {
            return Err(RuleError::RepeatedOption(QuotedToken::new(token)));
        }
        parse_option(&mut settings, &option, token, tokens)?;
        seen_options.push(option);
    }

    let rule = Rule::new(pattern, settings);
    match (settings.ttl, settings.max) {
        _ if rule.glob.as_exact_key().is_some_and(|key| key.ends_with(b":")) => {
            Err(RuleError::BarePrefix)
        }
        (None, _) if mode.is_enforcing() => Err(RuleError::NoTtl(mode)),
        (None, _) if settings.renew => Err(RuleError::RenewWithoutTtl),
        (Some(ttl), Some(max)) if ttl > max => Err(RuleError::TtlOverMax(ttl, max)),
        _ => Ok(rule),
    }
}

/// `option` is `token` in lower case.
fn parse_option<'a>(
    settings: &mut Settings,
    option: &[u8],
    token: &[u8],
    tokens: &mut Peekable<impl Iterator<Item = &'a [u8]>>,
) -> Result<(), RuleError> {
    let quote_option = || QuotedToken::new(token);
    let parse_millis = |token| {
        duration::parse_duration(token)
            .ok_or_else(|| RuleError::InvalidDuration(QuotedToken::new(token)))
    };
    let parse_ttl = |token| match parse_millis(token)? {
        0 => Err(RuleError::ZeroDuration(quote_option(), QuotedToken::new(token))),
        ttl => Ok(Some(ttl)),
    };
    let mut next_value = || tokens.next().ok_or_else(|| RuleError::NoValue(quote_option()));
    match (option, settings.mode) {
        (b"ttl" | b"max" | b"grace" | b"type" | b"sweep" | b"renew", Mode::Exempt)
        | (b"sweep", Mode::Audit) => {
            return Err(RuleError::NotInMode(quote_option(), settings.mode));
        }
        (b"ttl", _) => settings.ttl = parse_ttl(next_value()?)?,
        (b"max", _) => settings.max = parse_ttl(next_value()?)?,
        (b"grace", _) => settings.grace = parse_millis(next_value()?)?,
        (b"type", _) => settings.types = parse_key_types(next_value()?, tokens)?,
        (b"sweep", _) => settings.sweep = true,
        (b"renew", _) => settings.renew = true,
        (b"db", _) => settings.db = Some(parse_db(next_value()?)?),
        _ => return Err(RuleError::UnknownOption(quote_option())),
    }
    Ok(())
}

pub fn parse_db(token: &[u8]) -> Result<Db, RuleError> {
    let db = parse_integer(token).and_then(|number| Db::try_from(number).ok());
    db.filter(|&db| db >= 0).ok_or_else(|| RuleError::InvalidDb(QuotedToken::new(token)))
}

/// Parses a comma-separated list. After a trailing comma, it continues in the next token.
fn parse_key_types<'a>(
    mut list: &'a [u8],
    tokens: &mut impl Iterator<Item = &'a [u8]>,
) -> Result<KeyTypeSet, RuleError> {
    let mut key_types = KeyTypeSet::NONE;
    loop {
        let continued_list = list.strip_suffix(b",");
        for name in continued_list.unwrap_or(list).split(|&byte| byte == b',') {
            let invalid_token = if name.is_empty() { list } else { name };
            let create_error = || RuleError::UnknownType(QuotedToken::new(invalid_token));
            key_types = key_types.union(KeyTypeSet::parse_name(name).ok_or_else(create_error)?);
        }
        if continued_list.is_none() {
            return Ok(key_types);
        }
        list = tokens.next().ok_or_else(|| RuleError::UnknownType(QuotedToken::new(list)))?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::rule::escape_bytes;

    fn canonicalize_text(text: &[u8]) -> Result<String, String> {
        let rules = parse_policy(text).map_err(|error| error.to_string())?;
        Ok(escape_bytes(&render_policy(rules.iter())))
    }

    #[test]
    fn accepts_any_case_order_spacing_and_comments() {
        let expected = "a:* reject ttl 30m max 31d type list,hash sweep; b#1 exempt";
        for text in [
            expected,
            "a:* reject ttl 30m max 31d type list,hash sweep b#1 exempt",
            "\u{feff}# rules; two\r\n\r\n a:*\tREJECT Sweep TYPE Hash, list MAX 31D ttl 1800 # x\r\n\u{feff}b#1 Exempt;\r\n",
            "a:* reject ttl 30M max 744h type hash,list grace 1s sweep;b#1 exempt;b#1 exempt;# end",
        ] {
            assert_eq!(canonicalize_text(text.as_bytes()).as_deref(), Ok(expected), "{text:?}");
        }
    }

    #[test]
    fn error_names_the_rule_and_the_invalid_token() {
        for (text, message) in [
            ("a* audit; b* rejct ttl 1m", "rule 2 'b*': 'rejct' is not a mode"),
            ("a*", "rule 1 'a*': a mode must follow"),
            ("a* repair", "rule 1 'a*': 'repair' needs a ttl"),
            ("a* repair ttl", "rule 1 'a*': 'ttl' needs a value"),
            ("a* repair ttl 0", "rule 1 'a*': 'ttl' must be above zero, not '0'"),
            ("a* repair ttl 30 m", "rule 1 'a*': 'm' is not an option"),
            ("a* repair ttl soon", "rule 1 'a*': 'soon' is not a duration"),
            ("a* repair ttl 2h max 1h", "rule 1 'a*': 'ttl' 2h is above 'max' 1h"),
            ("a* audit ttl 1m TTL 2m", "rule 1 'a*': 'TTL' is given twice"),
            ("a* repair ttl 1h sweep audit", "rule 1 'a*': 'audit' is not an option"),
            ("\u{a0}a* exempt", "rule 1 '\\xc2\\xa0a*': '\\xc2\\xa0a*' contains an invisible"),
            ("a* repair\u{a0}ttl 1h", "rule 1 'a*': 'repair\\xc2\\xa0ttl' contains an invisible"),
            ("\x1b[1ma* exempt", "rule 1 '\\x1b[1ma*': '\\x1b[1ma*' contains an invisible"),
            ("a* audit renew", "rule 1 'a*': 'renew' needs a ttl"),
            ("a* exempt renew", "rule 1 'a*': 'renew' is not valid with exempt"),
            ("a* exempt db -1", "rule 1 'a*': '-1' is not the number of a database"),
            ("* repair ttl 1d # all; *_LOCK exempt", "rule 1 '*': its comment is ambiguous"),
            ("a* audit sweep", "rule 1 'a*': 'sweep' is not valid with audit"),
            ("a* exempt ttl 1m", "rule 1 'a*': 'ttl' is not valid with exempt"),
            ("a* audit type hash,json", "rule 1 'a*': 'json' is not a type"),
            ("session: audit", "rule 1 'session:': a pattern without a wildcard"),
            ("\"a*\" audit", "rule 1 '\"a*\"': patterns are not quoted"),
            ("a* audit; \\x61* exempt", "rule 2 '\\x61*': rule 1 has the same pattern"),
            ("a\0*\0 \0a\0", "rule 1 'a\\x00*\\x00': the text contains a NUL"),
        ] {
            let error = canonicalize_text(text.as_bytes()).unwrap_err();
            assert!(error.starts_with(message), "{text:?}: {error}");
        }
    }

    #[test]
    fn db_and_renew_are_options_unless_a_mode_follows() {
        for (text, expected) in [
            ("a* repair Renew DB 3 ttl 1 a* exempt", "a* repair ttl 1s db 3 renew; a* exempt"),
            ("a* audit db exempt renew audit", "a* audit; db exempt; renew audit"),
            ("db audit db 1 # one; or two\n# old; b* exempt", "db audit db 1"),
        ] {
            assert_eq!(canonicalize_text(text.as_bytes()).as_deref(), Ok(expected), "{text:?}");
        }
    }

    #[test]
    fn a_pattern_argument_may_contain_any_byte() {
        let text = join_arguments(&[b"#a b;\0\\ *", b"repair", b"ttl 1"]);
        assert_eq!(canonicalize_text(&text).unwrap(), r"\x23a\x20b\x3b\x00\x20* repair ttl 1s");
        assert_eq!(
            canonicalize_text(&join_arguments(&[b"a* audit b*", b"exempt"])).unwrap(),
            "a* audit; b* exempt"
        );
    }

    #[test]
    fn text_without_backslashes_has_the_same_rules() {
        let text = r#"a\x2a"%41 audit"#;
        let encoded_text = encode_backslashes(text.into());
        assert_eq!(escape_bytes(&encoded_text), "percent-encoded; a%5Cx2a%22%2541 audit");
        assert_eq!(canonicalize_text(&encoded_text).unwrap(), text);
        assert_eq!(encode_backslashes(b"a% audit".into()), b"a% audit");
    }

    #[test]
    fn enforces_the_rule_count_and_pattern_length_limits() {
        let create_rules =
            |count| (0..count).map(|index| format!("k{index}* audit\n")).collect::<String>();
        assert_eq!(parse_policy(create_rules(MAX_RULES).as_bytes()).unwrap().len(), MAX_RULES);
        assert_eq!(
            parse_policy(create_rules(MAX_RULES + 1).as_bytes()).unwrap_err(),
            PolicyError::TooManyRules
        );
        let create_rule = |len| format!("{} audit", "k".repeat(len));
        assert!(parse_policy(create_rule(MAX_PATTERN_LEN).as_bytes()).is_ok());
        assert!(parse_policy(create_rule(MAX_PATTERN_LEN + 1).as_bytes()).is_err());
    }

    #[test]
    fn parsed_text_survives_a_render_round_trip() {
        let characters = " | | |;|\n|#|*|\\|[|a|\u{feff}|,";
        let keywords = " audit| exempt| repair ttl 5| ttl| max| 1h| type| any| hash| sweep| \
                        grace 0| db 1| db| renew";
        let fragments: Vec<_> = characters.split('|').chain(keywords.split('|')).collect();
        let mut rng = fastrand::Rng::with_seed(3);
        let mut parsed_count = 0;
        for _ in 0..100_000 {
            let text: String =
                (0..rng.usize(..9)).map(|_| *rng.choice(&fragments).unwrap()).collect();
            let Ok(rules) = parse_policy(text.as_bytes()) else { continue };
            let rendered_text = render_policy(rules.iter());
            assert_eq!(
                canonicalize_text(&rendered_text),
                Ok(escape_bytes(&rendered_text)),
                "{text:?}"
            );
            parsed_count += rules.len();
        }
        assert!(parsed_count > 1_000, "only {parsed_count} rules were tried");
    }
}
