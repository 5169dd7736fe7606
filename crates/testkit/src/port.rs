//! Allocates loopback ports to tests, which may run in several processes at once.

use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

/// These ports and their cluster bus ports are disjoint, and below the kernel's ephemeral range.
const PORT_RANGE: Range<u16> = 11_000..21_000;
const BLOCK_SIZE: u16 = 100;
pub(crate) const CLUSTER_BUS_PORT_OFFSET: u16 = 10_000;

/// Reserves a block of ports until this process exits. The lock is a UDP socket on its first port.
fn reserve_port_block() -> Range<u16> {
    let try_lock_port = |port| Some((port, UdpSocket::bind(("127.0.0.1", port)).ok()?));
    let (first_port, lock) = PORT_RANGE
        .step_by(BLOCK_SIZE.into())
        .find_map(try_lock_port)
        .expect("no port block is free");
    std::mem::forget(lock);
    first_port..first_port + BLOCK_SIZE
}

fn is_port_free(port: u16) -> bool {
    let Ok(listener) = TcpListener::bind(("127.0.0.1", port)) else { return false };
    // A child that another thread is spawning has a copy of the descriptor until its `exec`, so
    // `close` alone could leave the socket listening.
    _ = TcpStream::from(OwnedFd::from(listener)).shutdown(Shutdown::Both);
    true
}

/// Returns a port that is free, as is its cluster bus port, and that no other running test has.
pub fn find_free_port() -> u16 {
    static UNUSED_PORTS: Mutex<Range<u16>> = Mutex::new(0..0);
    let mut unused_ports = UNUSED_PORTS.lock().unwrap();
    loop {
        match unused_ports
            .find(|&port| is_port_free(port) && is_port_free(port + CLUSTER_BUS_PORT_OFFSET))
        {
            Some(port) => return port,
            None => *unused_ports = reserve_port_block(),
        }
    }
}
