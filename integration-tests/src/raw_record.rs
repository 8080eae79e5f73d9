//! A Produce request in plain bytes, for a record that the Rust client's types cannot express.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::SystemTime,
};

use crate::{DEADLINE, Kafka};

impl Kafka {
    /// Appends a record to partition 0 of a single broker. It has one header, whose name may be any bytes.
    pub fn produce_with_header_name(&self, topic: &str, name: &[u8]) {
        let request = [
            &0i16.to_be_bytes()[..],  // Produce
            &3i16.to_be_bytes(),      // its version
            &0i32.to_be_bytes(),      // correlation id
            &(-1i16).to_be_bytes(),   // no client id
            &(-1i16).to_be_bytes(),   // no transactional id
            &(-1i16).to_be_bytes(),   // acks
            &10_000i32.to_be_bytes(), // timeout
            &1i32.to_be_bytes(),      // topics
            &(topic.len() as i16).to_be_bytes(),
            topic.as_bytes(),
            &1i32.to_be_bytes(), // partitions
            &0i32.to_be_bytes(),
            &sized(&batch(&record(name))),
        ];
        let mut socket = TcpStream::connect(&self.brokers).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(&sized(&request.concat())).unwrap();
        // The answer's size, correlation id, topic and partition come before its error code.
        let mut answer = vec![0; 22 + topic.len() + 2];
        socket.read_exact(&mut answer).unwrap();
        assert!(answer.ends_with(&[0, 0]), "the broker refused the record: {answer:?}");
    }
}

/// Its attributes and deltas are 0, and its key, value and header value are `x`.
fn record(header_name: &[u8]) -> Vec<u8> {
    let text = short(b"x");
    let one_header = [2];
    short(&[&[0, 0, 0][..], &text, &text, &one_header, &short(header_name), &text].concat())
}

fn batch(record: &[u8]) -> Vec<u8> {
    let now = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64).to_be_bytes();
    let (attributes_and_last_offset, no_producer) = ([0; 6], [0xff; 14]);
    let checked =
        [&attributes_and_last_offset[..], &now, &now, &no_producer, &1i32.to_be_bytes(), record].concat();
    let (base_offset, no_leader_epoch, magic) = ([0; 8], [0xff; 4], [2]);
    let body = [&no_leader_epoch[..], &magic, &crc32c(&checked).to_be_bytes(), &checked].concat();
    [&base_offset[..], &sized(&body)].concat()
}

/// After its length as a zigzag varint of one byte.
fn short(bytes: &[u8]) -> Vec<u8> {
    assert!(bytes.len() < 64);
    [&[bytes.len() as u8 * 2], bytes].concat()
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as i32).to_be_bytes(), bytes].concat()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82F6_3B78);
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}
