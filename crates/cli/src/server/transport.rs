//! The byte stream to a server: TCP, TLS or a unix socket.
//!
//! The `redis` crate's own connections take no certificate verifier, which [`super::tls`] needs.

use std::fmt;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use super::tls::TlsConnector;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

pub trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

/// A signal, even `SIGSTOP`, fails a read that has a timeout with `EINTR`, and the reply parser
/// does not retry it.
pub(super) struct RetryingReader<'a>(pub &'a mut dyn Stream);

impl Read for RetryingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.read(buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }
}

/// `timeout` applies to the connection attempt, and to each later read and write.
pub(super) fn open_stream(
    address: &Address,
    tls: Option<&TlsConnector>,
    timeout: Duration,
) -> io::Result<Box<dyn Stream>> {
    match address {
        Address::Unix(path) => {
            let socket = UnixStream::connect(path)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_write_timeout(Some(timeout))?;
            Ok(Box::new(socket))
        }
        Address::Tcp { host, port } => {
            let socket = connect_tcp(host, *port, timeout)?;
            socket.set_read_timeout(Some(timeout))?;
            socket.set_write_timeout(Some(timeout))?;
            socket.set_nodelay(true)?;
            Ok(match tls {
                Some(connector) => Box::new(connector.wrap_socket(socket, host)?),
                None => Box::new(socket),
            })
        }
    }
}

/// Tries each IP address of `host` in turn.
fn connect_tcp(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let mut last_error = io::Error::other("the host has no IP address that can be connected to");
    // A node may announce 0.0.0.0, which would lead to this machine.
    for address in (host, port).to_socket_addrs()?.filter(|address| !address.ip().is_unspecified())
    {
        match TcpStream::connect_timeout(&address, timeout) {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}
