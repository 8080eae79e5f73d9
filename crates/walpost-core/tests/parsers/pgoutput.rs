//! pgoutput messages of every kind, as they are written and with one byte changed.

use proptest::{collection::vec, option, prelude::*, sample::select};
use walpost_core::{
    Lsn, Transaction,
    pgoutput::{Message, POSTGRES_EPOCH, Relation, decode},
    row::{Column, Row, Spans},
};

use crate::{Mutation, percent_reaching};

/// A pgoutput message, before it is encoded.
#[derive(Clone, Debug)]
enum Written {
    Begin { lsn: u64, time: i64, xid: u32 },
    Commit { lsn: u64, end_lsn: u64, time: i64 },
    Relation { oid: u32, schema: String, table: String, columns: Vec<(String, u32, i32)> },
    Type { oid: u32, namespace: String, name: String },
    Insert { relation: u32, cells: Vec<Option<Vec<u8>>> },
    Logical { transactional: bool, prefix: String, content: Vec<u8> },
    Other { tag: u8, body: Vec<u8> },
}

impl Written {
    fn any() -> impl Strategy<Value = Self> {
        const NAME: &str = "[a-cé \"]{0,6}";
        let bytes = || vec(any::<u8>(), 0..20);
        let time = || -POSTGRES_EPOCH..POSTGRES_EPOCH;
        prop_oneof![
            1 => (any::<u64>(), time(), any::<u32>()).prop_map(|(lsn, time, xid)| Self::Begin { lsn, time, xid }),
            1 => (any::<u64>(), any::<u64>(), time()).prop_map(|(lsn, end_lsn, time)| Self::Commit { lsn, end_lsn, time }),
            2 => (any::<u32>(), NAME, NAME, vec((NAME, any::<u32>(), any::<i32>()), 0..4))
                .prop_map(|(oid, schema, table, columns)| Self::Relation { oid, schema, table, columns }),
            1 => (any::<u32>(), NAME, NAME).prop_map(|(oid, namespace, name)| Self::Type { oid, namespace, name }),
            4 => (any::<u32>(), vec(option::of(bytes()), 0..6)).prop_map(|(relation, cells)| Self::Insert { relation, cells }),
            2 => (any::<bool>(), NAME, bytes())
                .prop_map(|(transactional, prefix, content)| Self::Logical { transactional, prefix, content }),
            1 => (select(b"UDTOA".to_vec()), bytes()).prop_map(|(tag, body)| Self::Other { tag, body }),
        ]
    }

    fn encode(&self) -> Vec<u8> {
        let string = |text: &str| [text.as_bytes(), b"\0"].concat();
        let counted = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
        match self {
            Self::Begin { lsn, time, xid } => {
                [&b"B"[..], &lsn.to_be_bytes(), &time.to_be_bytes(), &xid.to_be_bytes()].concat()
            }
            Self::Commit { lsn, end_lsn, time } => {
                [&b"C\0"[..], &lsn.to_be_bytes(), &end_lsn.to_be_bytes(), &time.to_be_bytes()].concat()
            }
            Self::Relation { oid, schema, table, columns } => {
                let mut data =
                    [&b"R"[..], &oid.to_be_bytes(), &string(schema), &string(table), b"d"].concat();
                data.extend((columns.len() as u16).to_be_bytes());
                for (name, type_oid, modifier) in columns {
                    data.extend(
                        [&b"\x01"[..], &string(name), &type_oid.to_be_bytes(), &modifier.to_be_bytes()]
                            .concat(),
                    );
                }
                data
            }
            Self::Type { oid, namespace, name } => {
                [&b"Y"[..], &oid.to_be_bytes(), &string(namespace), &string(name)].concat()
            }
            Self::Insert { relation, cells } => {
                let mut data = [&b"I"[..], &relation.to_be_bytes(), b"N"].concat();
                data.extend((cells.len() as u16).to_be_bytes());
                for cell in cells {
                    match cell {
                        Some(bytes) => data.extend([&b"t"[..], &counted(bytes)].concat()),
                        None => data.push(b'n'),
                    }
                }
                data
            }
            Self::Logical { transactional, prefix, content } => {
                [&[b'M', u8::from(*transactional)][..], &[7; 8], &string(prefix), &counted(content)].concat()
            }
            Self::Other { tag, body } => [&[*tag], body.as_slice()].concat(),
        }
    }

    fn message(&self) -> Message<'_> {
        match self {
            &Self::Begin { lsn, time, xid } => {
                Message::Begin(Transaction { commit_lsn: Lsn(lsn), commit_time: time + POSTGRES_EPOCH, xid })
            }
            Self::Commit { end_lsn, .. } => Message::Commit { end_lsn: Lsn(*end_lsn) },
            Self::Relation { oid, schema, table, columns } => {
                let column = |(name, type_oid, modifier): &(String, u32, i32)| Column {
                    type_modifier: *modifier,
                    ..Column::new(name, *type_oid)
                };
                let columns = columns.iter().map(column).collect();
                Message::Relation(Relation {
                    oid: *oid,
                    schema: schema.clone(),
                    table: table.clone(),
                    columns,
                })
            }
            Self::Type { oid, namespace, name } => {
                Message::Type { oid: *oid, namespace: namespace.as_bytes(), name: name.as_bytes() }
            }
            Self::Insert { relation, .. } => Message::Insert { relation: *relation },
            Self::Logical { transactional, .. } => Message::Logical { transactional: *transactional },
            Self::Other { .. } => Message::Other,
        }
    }

    fn cells(&self) -> Vec<Option<Vec<u8>>> {
        match self {
            Self::Insert { cells, .. } => cells.clone(),
            Self::Logical { prefix, content, .. } => vec![Some(prefix.clone().into()), Some(content.clone())],
            _ => Vec::new(),
        }
    }
}

fn cells(data: &[u8], spans: &Spans) -> Vec<Option<Vec<u8>>> {
    let row = Row::new(data, spans, None);
    (0..row.width()).map(|at| row.cell(at).map(Vec::from)).collect()
}

#[test]
fn every_pgoutput_message_is_read_back_and_refused_if_it_is_shorter_or_longer() {
    let with_cells = percent_reaching(Written::any(), |written| {
        let (data, mut spans) = (written.encode(), Spans::new());
        assert_eq!(decode(&data, &mut spans), Ok(written.message()));
        assert_eq!(cells(&data, &spans), written.cells());
        if written.message() != Message::Other {
            assert!((0..data.len()).all(|length| decode(&data[..length], &mut spans).is_err()));
            assert!(decode(&[&data[..], b"n"].concat(), &mut spans).is_err());
        }
        !written.cells().is_empty()
    });
    assert!(with_cells >= 30, "{with_cells}%");
}

#[test]
fn whatever_pgoutput_accepts_has_its_cells_inside_the_message() {
    let byte = prop_oneof![0..4u8, select(b"ntuNIM".to_vec()), any::<u8>()];
    let accepted_with_cells =
        percent_reaching((Written::any(), Mutation::any(byte)), |(written, mutation)| {
            let (data, mut spans) = (mutation.apply(written.encode()), Spans::new());
            let Ok(message) = decode(&data, &mut spans) else { return false };
            assert!(spans.iter().flatten().all(|(start, end)| start <= end && *end <= data.len()));
            // An insert has no byte that is passed over, so none can be misread without a trace.
            if let Message::Insert { relation } = message {
                assert_eq!(Written::Insert { relation, cells: cells(&data, &spans) }.encode(), data);
            }
            !spans.is_empty()
        });
    assert!((15..40).contains(&accepted_with_cells), "{accepted_with_cells}%");
}
