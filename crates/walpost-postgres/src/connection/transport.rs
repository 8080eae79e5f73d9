//! The kinds of stream that a connection runs on.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpStream, UnixStream},
};
use tokio_openssl::SslStream;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send + Sync {
    /// `None` for a Unix socket.
    fn tcp(&mut self) -> Option<&mut Tcp>;
}

impl Io for UnixStream {
    fn tcp(&mut self) -> Option<&mut Tcp> {
        None
    }
}

impl Io for Tcp {
    fn tcp(&mut self) -> Option<&mut Tcp> {
        Some(self)
    }
}

impl Io for SslStream<Tcp> {
    fn tcp(&mut self) -> Option<&mut Tcp> {
        Some(self.get_mut())
    }
}

/// A TCP stream that the runtime can stop watching.
pub struct Tcp {
    watched: Option<TcpStream>,
    hushed: Option<std::net::TcpStream>,
}

impl Tcp {
    pub fn new(stream: TcpStream) -> Self {
        Self { watched: Some(stream), hushed: None }
    }

    /// Until its next use, what arrives wakes no one. Otherwise each packet wakes the runtime, even
    /// with no reader waiting, and on one host it is the sender that pays for that.
    pub fn hush(&mut self) -> io::Result<()> {
        if let Some(stream) = self.watched.take() {
            self.hushed = Some(stream.into_std()?);
        }
        Ok(())
    }

    fn stream(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        if let Some(stream) = self.hushed.take() {
            self.watched = Some(TcpStream::from_std(stream)?);
        }
        self.watched.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        self.stream()?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream()?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream()?.poll_shutdown(context)
    }
}
