//! What a relay serves with `--http`.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use crate::free_port;

pub struct Endpoint {
    pub address: String,
}

impl Endpoint {
    pub fn on_a_free_port() -> Self {
        Self { address: format!("127.0.0.1:{}", free_port()) }
    }

    /// The first sample whose name and labels start with `series`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let (mut socket, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(socket, "GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        let sample = answer.lines().find(|line| line.starts_with(series))?;
        Some(sample.rsplit(' ').next().unwrap().parse().unwrap())
    }
}
