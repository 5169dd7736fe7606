//! One connection to one server, with errors that a user can act on.

use std::collections::HashMap;
use std::fmt;
use std::io::Write;

use anyhow::{Result, anyhow, bail, ensure};
use redis::{Arg, Cmd, ErrorKind, FromRedisValue, Parser, RedisError, ServerError, Value, cmd};

use super::identity::{Identity, Mode};
use super::login::{Credentials, Login};
use super::transport::{self, RetryingReader, Stream};

pub struct Node {
    /// What the server reported when the connection was opened.
    pub identity: Identity,
    stream: Box<dyn Stream>,
    parser: Parser,
}

/// Unlike a lost connection, an error reply leaves the node usable.
pub struct ErrorReply(ServerError);

#[derive(Debug, thiserror::Error)]
#[error("authentication required: put a password in REDISCLI_AUTH or the URL")]
pub(super) struct PasswordRequired;

/// Commands to send at once. Unlike `redis::Pipeline`, it allocates nothing for each.
#[derive(Default)]
pub struct Batch {
    packed_commands: Vec<u8>,
    scratch_command: Cmd,
}

/// The fields of a section of `INFO`.
pub type Info = HashMap<String, String>;

impl Node {
    /// The errors of all methods omit the address, which the caller prefixes.
    pub fn connect(login: &Login) -> Result<Self> {
        let node = Self::open_connection(login)?;
        ensure!(
            node.identity.mode != Some(Mode::Sentinel),
            "it is a Sentinel: use a URL such as redis+sentinel://{}/mymaster",
            login.address
        );
        Ok(node)
    }

    /// Accepts a Sentinel too.
    pub(super) fn open_connection(login: &Login) -> Result<Self> {
        let describe_error = |error| describe_connect_error(login, &error);
        let stream = transport::open_stream(&login.address, login.tls.as_ref(), login.timeout)
            .map_err(|error| describe_error(error.into()))?;
        let mut node = Self { identity: Identity::default(), stream, parser: Parser::new() };
        // A TLS handshake failure or a protocol mismatch surfaces in the first exchange.
        let reply = node.authenticate(login.credentials.as_ref()).map_err(describe_error)?;
        if let Value::ServerError(error) = reply {
            // The reply's text is left out: where AUTH is renamed, it quotes the password.
            match error.code() {
                "DENIED" => bail!("login refused: the server is in protected mode"),
                "NOAUTH" => bail!(PasswordRequired),
                "WRONGPASS" => bail!("login refused: wrong user or password"),
                _ => ensure!(
                    login.credentials.is_none(),
                    "login refused: the server has no password, or does not support AUTH"
                ),
            }
        }
        for attribute in [["LIB-NAME", "safestr"], ["LIB-VER", env!("CARGO_PKG_VERSION")]] {
            _ = node.try_query::<()>(cmd("CLIENT").arg("SETINFO").arg(&attribute))?;
        }
        let hello_reply = node.run_optional_query(cmd("HELLO").arg(2))?.unwrap_or_default();
        node.identity =
            Identity::from_replies(&hello_reply, node.get_info("server")?.unwrap_or_default());
        Ok(node)
    }

    /// Returns the reply to `AUTH`, or to `PING` if there are no credentials.
    fn authenticate(&mut self, credentials: Option<&Credentials>) -> Result<Value, RedisError> {
        let Some(Credentials { user, password }) = credentials else {
            return self.exchange_command(&cmd("PING"));
        };
        match self.exchange_command(cmd("AUTH").arg(user).arg(password))? {
            // A server without ACLs takes only a password.
            Value::ServerError(error) if has_message(&error, "wrong number of arguments") => {
                self.exchange_command(cmd("AUTH").arg(password))
            }
            reply => Ok(reply),
        }
    }

    fn exchange_command(&mut self, command: &Cmd) -> Result<Value, RedisError> {
        self.write_bytes(&command.get_packed_command())?;
        self.parser.parse_value(RetryingReader(&mut *self.stream))
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> Result<(), RedisError> {
        self.stream.write_all(bytes)?;
        Ok(self.stream.flush()?)
    }

    /// Sends commands without waiting. Each needs a [`Self::receive_reply`].
    pub fn send_batch(&mut self, batch: &Batch) -> Result<()> {
        self.write_bytes(&batch.packed_commands).map_err(describe_lost_connection)
    }

    pub fn receive_reply<T: FromRedisValue>(&mut self) -> Result<Result<T, ErrorReply>> {
        match self
            .parser
            .parse_value(RetryingReader(&mut *self.stream))
            .map_err(describe_lost_connection)?
        {
            Value::ServerError(error) => Ok(Err(ErrorReply(error))),
            // The parser's error would quote the reply, which may contain users' data.
            value => T::from_redis_value(value)
                .map(Ok)
                .map_err(|_| anyhow!("the reply has an unexpected type")),
        }
    }

    /// Returns an error reply to the caller.
    pub fn try_query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<Result<T, ErrorReply>> {
        self.write_bytes(&command.get_packed_command()).map_err(describe_lost_connection)?;
        self.receive_reply()
    }

    /// Fails on any error reply.
    pub fn run_query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        self.try_query(command)?.map_err(|error| error.into_error(&get_command_name(command)))
    }

    /// `None` if `command` is denied, renamed or not supported. Fails on a transient error reply.
    pub fn run_optional_query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<Option<T>> {
        match self.try_query(command)? {
            Err(error) if error.is_transient() => Err(error.into_error(&get_command_name(command))),
            reply => Ok(reply.ok()),
        }
    }

    /// `None` if `INFO` is denied or renamed.
    pub fn get_info(&mut self, section: &str) -> Result<Option<Info>> {
        let text = self.run_optional_query::<String>(cmd("INFO").arg(section))?;
        Ok(text.map(|text| parse_fields(text.lines(), ':')))
    }

    pub fn get_info_field(&mut self, section: &str, name: &str) -> Result<Option<String>> {
        Ok(self.get_info(section)?.and_then(|mut info| info.remove(name)))
    }
}

fn has_message(error: &ServerError, prefix: &str) -> bool {
    error.details().is_some_and(|details| details.starts_with(prefix))
}

fn get_command_name(command: &Cmd) -> String {
    match command.args_iter().next() {
        Some(Arg::Simple(name)) => String::from_utf8_lossy(name).into_owned(),
        _ => "a command".into(),
    }
}

/// Splits a value of `INFO` such as `keys=5,expires=2`.
pub fn parse_subfields(value: &str) -> Info {
    parse_fields(value.split(','), '=')
}

fn parse_fields<'a>(pairs: impl Iterator<Item = &'a str>, separator: char) -> Info {
    let pairs = pairs.filter_map(|pair| pair.split_once(separator));
    pairs.map(|(name, value)| (name.into(), value.into())).collect()
}

impl Batch {
    pub fn add_command(&mut self, args: &[&[u8]]) {
        self.scratch_command.clear();
        self.scratch_command.arg(args).write_packed_command(&mut self.packed_commands);
    }
}

impl ErrorReply {
    pub fn code(&self) -> &str {
        self.0.code()
    }

    pub fn is_unknown_command(&self) -> bool {
        has_message(&self.0, "unknown command")
    }

    /// The server's current state causes the error, so it does not show that the command is
    /// denied or missing.
    pub fn is_transient(&self) -> bool {
        matches!(self.code(), "BUSY" | "LOADING" | "MASTERDOWN" | "CLUSTERDOWN" | "TRYAGAIN")
    }

    /// Another node of the cluster has the key, or may soon have it.
    pub fn is_redirection(&self) -> bool {
        matches!(self.code(), "MOVED" | "ASK" | "TRYAGAIN")
    }

    /// The user may run the command, but not on this key.
    pub fn is_key_denied(&self) -> bool {
        self.code() == "NOPERM" && self.0.details().unwrap_or_default().contains("to access")
    }

    pub fn into_error(self, command: &str) -> anyhow::Error {
        anyhow!("the server refused {command}: {self}")
    }
}

impl fmt::Display for ErrorReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The rest of the message quotes the arguments, which may include a secret key name.
        let details = self.0.details().unwrap_or_default();
        let details = details.split(", with args beginning").next().unwrap_or_default();
        write!(f, "{} {details}", self.code())
    }
}

fn describe_connect_error(login: &Login, error: &RedisError) -> anyhow::Error {
    let cause = describe_cause(error);
    let hint = match login.tls.is_some() {
        _ if error.is_connection_refusal() => "",
        true if error.is_timeout() => " (if the server does not use TLS, use redis://)",
        true if cause.contains("not valid for name") => " (use one of its names in the URL)",
        true if cause.contains("peer certificate") => " (--cacert names a CA to trust)",
        true if error.is_connection_dropped() => " (the server may require --cert and --key)",
        false if error.is_connection_dropped() => " (if the server uses TLS, use rediss://)",
        _ => "",
    };
    anyhow!("cannot connect: {cause}{hint}")
}

fn describe_lost_connection(error: RedisError) -> anyhow::Error {
    anyhow!("the connection was lost: {}", describe_cause(&error))
}

fn describe_cause(error: &RedisError) -> String {
    match error.kind() {
        _ if error.is_timeout() => "timed out waiting for the server".into(),
        ErrorKind::Parse => "the reply is not in the Redis protocol".into(),
        _ => error.to_string(),
    }
}
