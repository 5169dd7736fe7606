//! A loopback proxy that adds latency without limiting the bandwidth.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

/// Forwards connections to `server_port`, and delays each reply by `latency`. Returns its own port.
/// Its threads run until the process exits.
pub fn start_delay_proxy(server_port: u16, latency: Duration) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", server_port)).unwrap();
            [&client, &server].iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            forward_with_delay(server.try_clone().unwrap(), client.try_clone().unwrap(), latency);
            thread::spawn(move || {
                _ = io::copy(&mut &client, &mut &server);
                _ = server.shutdown(Shutdown::Both);
            });
        }
    });
    port
}

fn forward_with_delay(mut source: TcpStream, mut sink: TcpStream, latency: Duration) {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            _ = sender.send((Instant::now() + latency, buffer[..byte_count].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due_time, bytes) in receiver {
            thread::sleep(due_time.saturating_duration_since(Instant::now()));
            _ = sink.write_all(&bytes);
        }
        _ = sink.shutdown(Shutdown::Both);
    });
}
