//! Proxies on loopback in front of real servers. Their threads run until the test process exits.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use redis::{Parser, Value};
use safestr_testkit::*;

/// How a proxy deviates from the server behind it, for the commands that start with a prefix.
#[derive(Clone, Copy)]
pub enum Deviation {
    /// Replies that the command is unknown.
    Unknown(&'static str),
    /// Sends this RESP reply, and does not forward the command.
    Reply(&'static str, &'static str),
    /// Edits the text of the server's reply.
    Edit(&'static str, fn(&str) -> String),
    /// Replies OK to `SELECT` of an index below this limit, and does not forward it.
    IgnoreSelectBelow(u64),
}

/// Forwards each connection to the next of `backend_ports` in turn, and returns its own URL.
pub fn start_load_balancer(backend_ports: &[u16]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    forward_connections(listener, backend_ports);
    url
}

pub fn forward_connections(listener: TcpListener, backend_ports: &[u16]) {
    let ports = Vec::from(backend_ports).into_iter().cycle();
    thread::spawn(move || {
        for (client, port) in listener.incoming().flatten().zip(ports) {
            let Ok(server) = TcpStream::connect(("127.0.0.1", port)) else { continue };
            for (source, sink) in [(&client, &server), (&server, &client)] {
                let [mut source, mut sink] =
                    [source, sink].map(|socket| socket.try_clone().unwrap());
                sink.set_nodelay(true).unwrap();
                thread::spawn(move || {
                    _ = io::copy(&mut source, &mut sink);
                    _ = sink.shutdown(Shutdown::Both);
                });
            }
        }
    });
}

/// Calls `observe_request` with each chunk that a client sends, before forwarding it. Returns the
/// proxy's port.
pub fn start_observing_proxy(
    server_port: u16,
    observe_request: impl Fn(&str) + Send + Sync + 'static,
) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, observe_request) =
        (listener.local_addr().unwrap().port(), Arc::new(observe_request));
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
            let [mut source, mut sink] =
                [&server, &client].map(|socket| socket.try_clone().unwrap());
            [&source, &sink].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            thread::spawn(move || io::copy(&mut source, &mut sink));
            let (observe_request, mut buffer) = (observe_request.clone(), vec![0; 1 << 16]);
            thread::spawn(move || {
                while let Ok(byte_count @ 1..) = client.read(&mut buffer) {
                    observe_request(&String::from_utf8_lossy(&buffer[..byte_count]));
                    _ = server.write_all(&buffer[..byte_count]);
                }
            });
        }
    });
    port
}

/// Starts a proxy with these deviations, and returns its URL.
pub fn start_proxy(server: &Server, deviations: &[Deviation]) -> String {
    start_routing_proxy(vec![server.port], deviations, |_| 0)
}

/// `select_backend` maps the number of `SCAN`s so far on a connection to an index into `backend_ports`.
pub fn start_routing_proxy(
    backend_ports: Vec<u16>,
    deviations: &[Deviation],
    select_backend: fn(usize) -> usize,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    let deviations = deviations.to_vec();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let connect_backend = |&port| Client::connect(port).unwrap();
            let mut backends: Vec<_> = backend_ports.iter().map(connect_backend).collect();
            let deviations = deviations.clone();
            thread::spawn(move || {
                client.set_nodelay(true).unwrap();
                let (mut parser, mut scan_count) = (Parser::new(), 0);
                while let Ok(command) = parser.parse_value(&client) {
                    let args: Vec<_> =
                        Reply(command).get_items().iter().map(Reply::to_text).collect();
                    let reply = handle_command(
                        &args,
                        &mut backends[select_backend(scan_count)],
                        &deviations,
                    );
                    scan_count += usize::from(args[0] == "SCAN");
                    _ = client.write_all(reply.as_bytes());
                }
            });
        }
    });
    url
}

fn handle_command(args: &[String], backend: &mut Client, deviations: &[Deviation]) -> String {
    let command = args.join(" ");
    for deviation in deviations {
        match *deviation {
            Deviation::Unknown(prefix) if command.starts_with(prefix) => {
                return format!("-ERR unknown command '{}'\r\n", args[0]);
            }
            Deviation::Reply(prefix, reply) if command.starts_with(prefix) => return reply.into(),
            Deviation::Edit(prefix, edit_reply) if command.starts_with(prefix) => {
                return encode_value(Value::BulkString(
                    edit_reply(&backend.run_args(args).to_text()).into(),
                ));
            }
            Deviation::IgnoreSelectBelow(db_limit) if args[0] == "SELECT" => {
                let is_db_in_range = args[1].parse::<u64>().unwrap() < db_limit;
                return if is_db_in_range { "+OK\r\n" } else { "-ERR invalid DB index\r\n" }.into();
            }
            _ => {}
        }
    }
    backend.try_run_args(args).map(|reply| encode_value(reply.0)).unwrap_or_default()
}

fn encode_value(value: Value) -> String {
    match value {
        Value::Nil => "$-1\r\n".into(),
        Value::Int(number) => format!(":{number}\r\n"),
        Value::Okay => "+OK\r\n".into(),
        Value::SimpleString(text) => format!("+{text}\r\n"),
        Value::BulkString(bytes) => {
            format!("${}\r\n{}\r\n", bytes.len(), String::from_utf8(bytes).unwrap())
        }
        Value::Array(items) => {
            format!("*{}\r\n", items.len())
                + &items.into_iter().map(encode_value).collect::<String>()
        }
        Value::ServerError(_) => format!("{}\r\n", Reply(value)),
        _ => panic!("not a RESP2 value: {value:?}"),
    }
}
