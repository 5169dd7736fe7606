//! A reply, and its notation in tests: `OK`, `nil`, `5`, `"text"`, `[1, 2]`, `{"key": 1}` and
//! `-ERR message`.

use std::fmt;

use redis::Value;

#[derive(Clone, PartialEq)]
pub struct Reply(pub Value);

impl Reply {
    pub fn is_error(&self) -> bool {
        matches!(self.0, Value::ServerError(_))
    }

    #[track_caller]
    pub fn as_integer(&self) -> i64 {
        let Value::Int(value) = self.0 else { panic!("not an integer: {self}") };
        value
    }

    #[track_caller]
    pub fn to_bytes(&self) -> Vec<u8> {
        match &self.0 {
            Value::BulkString(bytes) => bytes.clone(),
            Value::SimpleString(text) | Value::VerbatimString { text, .. } => text.clone().into(),
            _ => panic!("not a string: {self}"),
        }
    }

    #[track_caller]
    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.to_bytes()).into_owned()
    }

    /// The elements of an array, or the alternating keys and values of a map.
    #[track_caller]
    pub fn get_items(&self) -> Vec<Reply> {
        match self.0.clone() {
            Value::Array(items) | Value::Set(items) => items.into_iter().map(Reply).collect(),
            Value::Map(pairs) => {
                pairs.into_iter().flat_map(|(key, value)| [Reply(key), Reply(value)]).collect()
            }
            _ => panic!("not an array: {self}"),
        }
    }

    #[track_caller]
    pub fn find_field(&self, name: &str) -> Option<Reply> {
        self.get_items()
            .chunks(2)
            .find(|pair| pair[0].to_text() == name)
            .map(|pair| pair[1].clone())
    }

    #[track_caller]
    pub fn get_field(&self, name: &str) -> Reply {
        let Some(value) = self.find_field(name) else { panic!("no field {name} in {self}") };
        value
    }

    /// The values of the fields in `names`. Spaces separate both the names and the values.
    #[track_caller]
    pub fn format_fields(&self, names: &str) -> String {
        names.split(' ').map(|name| self.get_field(name).to_string()).collect::<Vec<_>>().join(" ")
    }

    /// Applies [`matches_pattern`] to the reply's notation.
    pub fn matches_pattern(&self, pattern: &str) -> bool {
        matches_pattern(&self.to_string(), pattern)
    }
}

/// In `pattern`, `…` matches any text.
pub fn matches_pattern(text: &str, pattern: &str) -> bool {
    let mut literals = pattern.split('…');
    let Some(mut remainder) = text.strip_prefix(literals.next().unwrap()) else { return false };
    let Some(suffix) = literals.next_back() else { return remainder.is_empty() };
    literals
        .all(|literal| remainder.split_once(literal).map(|(_, tail)| remainder = tail).is_some())
        && remainder.ends_with(suffix)
}

fn format_value(value: &Value) -> String {
    let format_list =
        |items: &[Value]| items.iter().map(format_value).collect::<Vec<_>>().join(", ");
    match value {
        Value::Okay => "OK".into(),
        Value::Nil => "nil".into(),
        Value::Int(value) => value.to_string(),
        Value::Double(value) => format!("{value:?}d"),
        Value::SimpleString(text) => text.clone(),
        Value::BulkString(bytes) => format!("\"{}\"", bytes.escape_ascii()),
        Value::Array(items) | Value::Set(items) => format!("[{}]", format_list(items)),
        Value::Push { kind, data } => format!(">{kind} [{}]", format_list(data)),
        Value::Map(pairs) => {
            let format_pair = |(key, value): &(Value, Value)| {
                format!("{}: {}", format_value(key), format_value(value))
            };
            format!("{{{}}}", pairs.iter().map(format_pair).collect::<Vec<_>>().join(", "))
        }
        Value::ServerError(error) => format!("-{} {}", error.code(), error.details().unwrap_or("")),
        _ => format!("{value:?}"),
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format_value(&self.0))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}
