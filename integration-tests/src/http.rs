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

    /// The answer's status and body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let (mut socket, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        write!(socket, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        socket.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    pub fn healthy(&self) -> bool {
        self.get("/healthz").0 == 200
    }

    /// The first sample whose name and labels start with `series`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let metrics = self.get("/metrics").1;
        let sample = metrics.lines().find(|line| line.starts_with(series))?;
        Some(sample.rsplit(' ').next().unwrap().parse().unwrap())
    }
}
