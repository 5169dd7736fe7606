//! A connection that takes commands in the syntax of redis-cli.

use std::io::{self, BufRead, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::lockstep::Lockstep;
use crate::{Reply, ServerBuilder, wait_until};

const READ_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Client {
    pub(crate) socket: TcpStream,
    /// No key is older: the server's first start, or this client's last `FLUSHALL`.
    pub(crate) dataset_start_time: Instant,
    pub(crate) lockstep: Option<Lockstep>,
    parser: redis::Parser,
    max_byte: u8,
}

/// Replaces each byte above `max_byte` with `?`.
struct MaskingReader<'a> {
    socket: &'a TcpStream,
    max_byte: u8,
}

impl Read for MaskingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The exit of another test's child process can interrupt a read that has a timeout.
        let byte_count = loop {
            match self.socket.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        for byte in buffer[..byte_count].iter_mut().filter(|byte| **byte > self.max_byte) {
            *byte = b'?';
        }
        Ok(byte_count)
    }
}

/// Splits `line` at spaces outside double quotes. Inside them, `\n` and `\xHH` are escapes.
pub fn split_args(line: &str) -> Vec<Vec<u8>> {
    let mut args = Vec::new();
    for (index, segment) in line.split('"').enumerate() {
        if index % 2 == 0 {
            args.extend(segment.split_whitespace().map(Vec::from));
            continue;
        }
        let quoted_text = segment.replace(r"\n", "\n");
        let mut chunks = quoted_text.split(r"\x");
        let mut arg = Vec::from(chunks.next().unwrap());
        for chunk in chunks {
            arg.push(u8::from_str_radix(&chunk[..2], 16).unwrap());
            arg.extend(chunk[2..].bytes());
        }
        args.push(arg);
    }
    args
}

fn encode_command(args: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut command = redis::Cmd::new();
    args.iter().for_each(|arg| _ = command.arg(arg.as_ref()));
    command.get_packed_command()
}

impl Client {
    pub fn connect(port: u16) -> io::Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        let parser = redis::Parser::new();
        Ok(Self {
            socket,
            dataset_start_time: Instant::now(),
            lockstep: None,
            parser,
            max_byte: u8::MAX,
        })
    }

    /// For commands that process millions of keys.
    pub fn without_read_timeout(self) -> Self {
        self.socket.set_read_timeout(None).unwrap();
        self
    }

    /// Reads each non-ASCII byte as `?`. The server's errors quote their input, and the parser
    /// accepts only UTF-8 in an error.
    pub fn mask_non_ascii_bytes(&mut self) {
        self.max_byte = 0x7f;
    }

    pub fn get_local_address(&self) -> String {
        self.socket.local_addr().unwrap().to_string()
    }

    pub fn try_run_args(&mut self, args: &[impl AsRef<[u8]>]) -> redis::RedisResult<Reply> {
        if let Some(lockstep) = self.lockstep.take() {
            let reply = lockstep.run_step(self, args);
            self.lockstep = Some(lockstep);
            return reply;
        }
        self.send_args(args)?;
        self.try_read_reply()
    }

    pub(crate) fn send_args(&mut self, args: &[impl AsRef<[u8]>]) -> io::Result<()> {
        self.socket.write_all(&encode_command(args))
    }

    #[track_caller]
    pub fn run_args(&mut self, args: &[impl AsRef<[u8]>]) -> Reply {
        self.try_run_args(args).expect("the server sent no reply")
    }

    #[track_caller]
    pub fn run_command(&mut self, command: &str) -> Reply {
        let send_time = Instant::now();
        let reply = self.run_args(&split_args(command));
        if command == "FLUSHALL" && reply.matches_pattern("OK") {
            self.dataset_start_time = send_time;
        }
        reply
    }

    /// Sends `command` without reading its reply.
    pub fn send_command(&mut self, command: &str) {
        self.send_args(&split_args(command)).unwrap();
    }

    #[track_caller]
    pub fn read_reply(&mut self) -> Reply {
        self.try_read_reply().expect("the server sent no reply")
    }

    pub(crate) fn try_read_reply(&mut self) -> redis::RedisResult<Reply> {
        let reader = MaskingReader { socket: &self.socket, max_byte: self.max_byte };
        self.parser.parse_value(reader).map(Reply)
    }

    #[track_caller]
    pub fn run_pipeline(&mut self, commands: &[Vec<Vec<u8>>]) -> Vec<Reply> {
        let requests: Vec<_> = commands.iter().map(|args| encode_command(args)).collect();
        self.socket.write_all(&requests.concat()).unwrap();
        commands.iter().map(|_| self.read_reply()).collect()
    }

    /// As `run_pipeline` for lines of text, and asserts that no reply is an error.
    #[track_caller]
    pub fn assert_pipeline_succeeds(&mut self, commands: &[impl AsRef<str>]) -> Vec<Reply> {
        let commands: Vec<_> = commands.iter().map(|line| split_args(line.as_ref())).collect();
        let replies = self.run_pipeline(&commands);
        assert!(!replies.iter().any(Reply::is_error), "{replies:?}");
        replies
    }

    /// Runs each line of `script` as a command. After `=>` comes the pattern that the reply must
    /// match, or `~600` for [`Self::matches_ttl`]. Without `=>`, the reply must not be an error.
    #[track_caller]
    pub fn assert_replies(&mut self, script: &str) -> &mut Self {
        for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (command, expected) = line.split_once(" => ").unzip();
            let reply = self.run_command(command.unwrap_or(line));
            let is_reply_expected = match expected.map(str::trim) {
                None => !reply.is_error(),
                Some(pattern) => match pattern.strip_prefix('~') {
                    Some(seconds) => self.matches_ttl(&reply, seconds.parse().unwrap()),
                    None => reply.matches_pattern(pattern),
                },
            };
            assert!(is_reply_expected, "{line}\n  but got: {reply}");
        }
        self
    }

    /// Whether `reply` is a TTL that was set to `initial_ttl_seconds`. It may be lower by the measured
    /// [age of the dataset](Self::get_dataset_age_seconds), and by no more.
    pub fn matches_ttl(&self, reply: &Reply, initial_ttl_seconds: i64) -> bool {
        let min_ttl_seconds = (initial_ttl_seconds - self.get_dataset_age_seconds()).max(1);
        matches!(reply.0, redis::Value::Int(ttl) if (min_ttl_seconds..=initial_ttl_seconds).contains(&ttl))
    }

    /// The time since the server's first start or this client's last `FLUSHALL`, rounded up. A test
    /// that checks a TTL on a replica must start the replica before it sets that TTL.
    pub fn get_dataset_age_seconds(&self) -> i64 {
        self.dataset_start_time.elapsed().as_secs() as i64 + 1
    }

    /// Runs `template` with `%` replaced by each index below `count`. No reply may be an error.
    #[track_caller]
    pub fn populate_keys(&mut self, count: usize, template: &str) -> &mut Self {
        const BATCH_SIZE: usize = 5_000;
        for batch_start in (0..count).step_by(BATCH_SIZE) {
            let commands: Vec<_> = (batch_start..count.min(batch_start + BATCH_SIZE))
                .map(|index| split_args(&template.replace('%', &index.to_string())))
                .collect();
            let first_error = self.run_pipeline(&commands).into_iter().find(Reply::is_error);
            assert_eq!(first_error, None, "{template}");
        }
        self
    }

    /// A faster `populate_keys` that uses the inline protocol, for commands whose replies are one
    /// line. Returns the number of error replies.
    pub fn send_bulk_commands(&mut self, indexes: Range<usize>, template: &str) -> usize {
        const BATCH_SIZE: usize = 2_000;
        let (mut error_count, mut reader) = (0, io::BufReader::new(&self.socket));
        for batch_start in indexes.clone().step_by(BATCH_SIZE) {
            let batch = batch_start..indexes.end.min(batch_start + BATCH_SIZE);
            let format_line = |index: usize| template.replace('%', &index.to_string()) + "\r\n";
            let request = if template.contains('%') {
                batch.clone().map(format_line).collect()
            } else {
                format_line(0).repeat(batch.len())
            };
            (&self.socket).write_all(request.as_bytes()).unwrap();
            for _ in batch {
                // Unlike `fill_buf`, this retries after a signal.
                let mut type_byte = [0];
                io::Read::read_exact(&mut reader, &mut type_byte)
                    .expect("the server sent no reply");
                error_count += usize::from(type_byte == *b"-");
                reader.skip_until(b'\n').unwrap();
            }
        }
        error_count
    }

    pub fn get_info_field(&mut self, section: &str, field: &str) -> Option<String> {
        let info = self.run_command(&format!("INFO {section}")).to_text();
        info.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.to_string()))
    }

    /// A numeric field from any section of `INFO`.
    #[track_caller]
    pub fn get_info_number(&mut self, field: &str) -> i64 {
        self.get_info_field("everything", field).expect(field).parse().unwrap()
    }

    /// A numeric field of `INFO safestr`, named without its `safestr_` prefix.
    #[track_caller]
    pub fn get_module_stat(&mut self, field: &str) -> i64 {
        self.get_info_field("safestr", &format!("safestr_{field}")).expect(field).parse().unwrap()
    }

    #[track_caller]
    pub fn get_policy_digest(&mut self) -> String {
        self.get_info_field("safestr", "safestr_policy_digest").expect("the module is not loaded")
    }

    /// The names of the commands that the server lacks without the module.
    pub fn list_module_commands(&mut self) -> Vec<String> {
        let list_commands = |client: &mut Client| -> Vec<_> {
            let entries = client.run_command("COMMAND").get_items();
            entries.iter().map(|entry| entry.get_items()[0].to_text()).collect()
        };
        let builtin_names = list_commands(&mut ServerBuilder::without_module().start().connect());
        let mut module_names = list_commands(self);
        module_names.retain(|name| !builtin_names.contains(name));
        assert!(module_names.len() >= 9, "{module_names:?}");
        module_names
    }

    /// Whether `safestr_backported` lists `form`. Otherwise the server implements that form.
    pub fn is_backported(&mut self, form: &str) -> bool {
        let forms = self.get_info_field("safestr", "safestr_backported").unwrap();
        forms.split(' ').any(|backported_form| backported_form == form)
    }

    /// Waits until no key is in grace and no sweep runs.
    #[track_caller]
    pub fn wait_until_idle(&mut self) -> &mut Self {
        wait_until("no key is in grace and no sweep runs", || {
            self.get_module_stat("pending") + self.get_module_stat("sweep_running") == 0
        });
        self
    }

    /// The number of keys without a TTL in database 0.
    pub fn count_persistent_keys(&mut self) -> i64 {
        self.count_persistent_keys_in_db(0)
    }

    pub fn count_persistent_keys_in_db(&mut self, db: u32) -> i64 {
        let stats = self.get_info_field("keyspace", &format!("db{db}"));
        let stats = stats.unwrap_or("keys=0,expires=0".into());
        let mut counts = stats.split(['=', ',']).filter_map(|token| token.parse::<i64>().ok());
        counts.next().unwrap() - counts.next().unwrap()
    }
}
