//! Records the commands that a primary sends to its replicas.

use std::io::Read;

use crate::{Client, Reply, Server};

const END_MARKER: &str = "end-of-stream";

pub struct ReplicationStream {
    replica_connection: Client,
    /// Publishes `END_MARKER`, which ends each read of the stream.
    marker_client: Client,
}

impl ReplicationStream {
    pub fn attach_to_primary(primary: &Server) -> Self {
        let mut replica_connection = primary.connect();
        replica_connection.send_command("SYNC");
        // The primary sends newlines, then `$<length>`, then the snapshot without a final CRLF.
        let mut header = Vec::new();
        while !header.ends_with(b"\r\n") {
            let mut byte = [0];
            replica_connection.socket.read_exact(&mut byte).unwrap();
            header.extend(byte);
        }
        let snapshot_len =
            String::from_utf8(header).unwrap().trim().trim_start_matches('$').parse().unwrap();
        replica_connection.socket.read_exact(&mut vec![0; snapshot_len]).unwrap();
        let mut stream = Self { replica_connection, marker_client: primary.connect() };
        stream.read_commands();
        stream
    }

    /// As `take_commands_with_transactions`, without `MULTI` and `EXEC`. Redis 6.2 wraps even a
    /// single command in them.
    pub fn take_commands(&mut self) -> Vec<String> {
        let mut commands = self.take_commands_with_transactions();
        commands.retain(|command| command != "MULTI" && command != "EXEC");
        commands
    }

    /// The commands since the last call, except `PING`, `PUBLISH` and `SELECT`.
    pub fn take_commands_with_transactions(&mut self) -> Vec<String> {
        let mut commands = self.read_commands();
        commands.retain(|args| !["PING", "PUBLISH", "SELECT"].contains(&&*args[0]));
        commands.iter().map(|args| args.join(" ")).collect()
    }

    /// The module's messages since the last call. Each is the argument of a `PING`.
    pub fn take_module_messages(&mut self) -> Vec<String> {
        let pings = self.read_commands().into_iter().filter(|args| args[0] == "PING");
        pings.filter_map(|args| args.into_iter().nth(1)).collect()
    }

    fn read_commands(&mut self) -> Vec<Vec<String>> {
        self.marker_client.assert_replies(&format!("PUBLISH test {END_MARKER}"));
        let read_command = || {
            let command = self.replica_connection.read_reply();
            let mut args: Vec<_> = command.get_items().iter().map(Reply::to_text).collect();
            args[0].make_ascii_uppercase();
            Some(args).filter(|args| args.last().unwrap() != END_MARKER)
        };
        std::iter::from_fn(read_command).collect()
    }
}
