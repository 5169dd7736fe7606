//! Blocks a server between the commands of one client. Its background work, its grace clock and its
//! other clients then advance by a few milliseconds for each command, however late the test thread
//! is scheduled. TTLs still follow the wall clock.
//!
//! The server blocks in `MODULE LOAD` of a FIFO, until the client writes an invalid ELF header.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use tempfile::TempDir;

use crate::{Client, Reply, split_args};

const INVALID_ELF_HEADER: [u8; 64] = [0; 64];
/// Returns the server to its event loop, since no test has this many replicas.
const YIELD_COMMAND: &str = "WAIT 99 1";

pub(crate) struct Lockstep {
    _directory: TempDir,
    fifo: File,
    /// These follow each command. The first `WAIT` can time out before the server flushes the
    /// command's reply, and the second cannot.
    blocking_commands: [Vec<Vec<u8>>; 3],
}

impl Client {
    /// Runs `run_commands` in lockstep with the server, which must be a primary. It must use only
    /// this client's commands that wait for one reply. The server keeps an `hz` of 500 afterwards.
    #[track_caller]
    pub fn run_in_lockstep<T>(&mut self, run_commands: impl FnOnce(&mut Self) -> T) -> T {
        // An idle server checks the timeout of `WAIT` only in its cron.
        self.assert_replies("CONFIG SET hz 500");
        let lockstep = Lockstep::new();
        lockstep.blocking_commands.iter().for_each(|args| self.send_args(args).unwrap());
        self.lockstep = Some(lockstep);
        let result = run_commands(self);
        self.lockstep.take().unwrap().resume_server(self).unwrap();
        result
    }
}

impl Lockstep {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let path = directory.path().join("lockstep");
        // The server loads only an executable file.
        assert!(Command::new("mkfifo").args(["-m", "700"]).arg(&path).status().unwrap().success());
        // With read access too, `open` does not wait for the server.
        let fifo = File::options().read(true).write(true).open(&path).unwrap();
        let load_command = format!("MODULE LOAD \"{}\"", path.display());
        let blocking_commands = [YIELD_COMMAND, YIELD_COMMAND, &load_command].map(split_args);
        Self { _directory: directory, fifo, blocking_commands }
    }

    /// Queues the command and the next block before it ends the current block.
    pub(crate) fn run_step(
        &self,
        client: &mut Client,
        args: &[impl AsRef<[u8]>],
    ) -> redis::RedisResult<Reply> {
        client.send_args(args)?;
        self.blocking_commands.iter().try_for_each(|args| client.send_args(args))?;
        self.resume_server(client)?;
        client.try_read_reply()
    }

    /// Ends the current block, and reads the replies of `blocking_commands`.
    fn resume_server(&self, client: &mut Client) -> redis::RedisResult<()> {
        (&self.fifo).write_all(&INVALID_ELF_HEADER)?;
        for pattern in ["…", "…", "-ERR Error loading…"] {
            let reply = client.try_read_reply()?;
            assert!(reply.matches_pattern(pattern), "the server did not block: {reply}");
        }
        Ok(())
    }
}
