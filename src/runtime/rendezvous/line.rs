//! A connection that carries one short line of JSON each way, and never blocks.

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;

/// The limit for a line, about four times the length of a real message.
pub const LINE_BYTES_MAX: usize = 4096;

pub struct Line<S = TcpStream> {
    pub stream: S,
    so_far: Vec<u8>,
}

impl Line {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self::over(stream))
    }

    /// Sends the message. This cannot block, since a new connection's buffer has room for a whole line.
    pub fn write(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }
}

impl<S: Read> Line<S> {
    /// A line over a stream that is already known not to block.
    pub fn over(stream: S) -> Self {
        Self { stream, so_far: Vec::new() }
    }

    /// The message, or `None` until its whole line has come. A line that is too long, is no such message, or can no
    /// longer come is an error.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let room_bytes = (LINE_BYTES_MAX - self.so_far.len()) as u64;
        let read = self.stream.by_ref().take(room_bytes).read_to_end(&mut self.so_far);
        match read {
            _ if self.so_far.contains(&b'\n') => Ok(Some(serde_json::from_slice(&self.so_far)?)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            _ => Err(ErrorKind::UnexpectedEof.into()),
        }
    }
}
