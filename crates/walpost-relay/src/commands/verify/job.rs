//! Picks the rows of an outbox that an audit must look at, and takes them through a comparison.

use std::collections::BTreeSet;

use walpost_core::{Error, Result, Snapshot, evidence::Bounds, formats::state::Gap, row::Row};
use walpost_postgres::{
    catalog, marks,
    scan::{self, Scan},
    table,
};

use super::{
    Mode,
    comparison::{Comparison, Findings, with_notes},
    receipts::GapReceipts,
    unsent::Settled,
};
use crate::{
    Relay,
    cleanup::Cleaner,
    commands::Selection,
    outbox::BoundOutbox,
    pipeline::{Pipeline, Publisher, Sent, send_scan},
    servers::Servers,
};

/// Bounds the memory. The topics are read once for each so many rows.
const ROWS_AT_ONCE: u64 = 8_000_000;

/// One try at an audit, in one snapshot.
pub struct Job<'a> {
    relay: &'a Relay,
    selection: &'a Selection,
    servers: Servers,
    outboxes: &'a [BoundOutbox],
    pub snapshot: Snapshot,
    pub settled: Settled,
    pub gaps: Vec<Gap>,
    receipts: GapReceipts,
    /// It looks only at the rows that may lie in a gap.
    pub is_for_gaps: bool,
}

impl<'a> Job<'a> {
    pub async fn new(
        relay: &'a Relay,
        selection: &'a Selection,
        mode: Mode,
        mut servers: Servers,
        outboxes: &'a [BoundOutbox],
    ) -> Result<Self> {
        let Servers { primary, connection, cluster, .. } = &mut servers;
        let has_run = marks::read(connection, &cluster.kafka.name).await?.own().is_some();
        // This keeps the sort of a gap's rows off the server's disk, unless they are very many.
        connection.query(&format!("{}; SET LOCAL work_mem = '128MB'", scan::BEGIN)).await?;
        let snapshot = catalog::current_snapshot(connection).await?;
        let settled = Settled::wait(primary, cluster, outboxes).await?;
        if has_run && settled.state.is_none() {
            return Err(Error::halt("this relay has run before, but Kafka has no readable checkpoint")
                .help("check --kafka; if this is the right cluster, run `walpost recover` first"));
        }
        let mut gaps = settled.state.as_ref().map(|state| state.gaps.clone()).unwrap_or_default();
        if selection.outbox.is_some() {
            let picked = selection.pick(outboxes)?;
            gaps.retain(|gap| picked.iter().any(|outbox| outbox.id == gap.outbox_id));
        }
        let receipts = GapReceipts::read(cluster, &gaps).await?;
        let is_for_gaps = mode != Mode::Verify && !gaps.is_empty();
        Ok(Self { relay, selection, servers, outboxes, snapshot, settled, gaps, receipts, is_for_gaps })
    }

    /// The gaps of messages, of removed outboxes, and of tables that were replaced and still exist.
    pub async fn beyond_repair(&mut self, picked: &[&BoundOutbox]) -> Result<Vec<u32>> {
        let tables = Vec::from_iter(self.gaps.iter().filter_map(|gap| gap.table));
        let existing = table::existing(&mut self.servers.connection, &tables).await?;
        let has_its_rows = |gap: &Gap, outbox: &BoundOutbox| {
            let elsewhere = gap.table.filter(|oid| existing.contains(oid) && !self.is_foreign(gap));
            outbox.id == gap.outbox_id
                && outbox.table.as_ref().is_some_and(|table| elsewhere.is_none_or(|oid| oid == table.oid))
        };
        let beyond = self.gaps.iter().filter(|gap| !picked.iter().any(|outbox| has_its_rows(gap, outbox)));
        Ok(beyond.map(|gap| gap.id).collect())
    }

    fn is_foreign(&self, gap: &Gap) -> bool {
        self.settled.state.as_ref().is_some_and(|state| gap.id <= state.checkpoint.last_foreign_gap)
    }

    /// With a `publisher`, it sends what `mode` asks for and adds that to `repaired`.
    pub async fn compare(
        &mut self,
        outbox: &BoundOutbox,
        mode: Mode,
        mut publisher: Option<&mut Publisher<'_>>,
        repaired: &mut u64,
    ) -> Result<Outcome> {
        if outbox.config.mapping.unrepeatable().topic {
            return Err(Error::config(format!(
                "the topic of {} depends on the commit, which its rows do not tell",
                outbox.name
            )));
        }
        let mut scan = match outbox.ordered_scan("verify") {
            Ok(ordered) if outbox.has_order() => ordered,
            _ => outbox.scan("verify")?.in_writing_order(),
        };
        scan.lock(&mut self.servers.connection).await?;
        let (bounds, is_rehearsal) = self.bounds(outbox, &scan).await?;
        let Servers { primary, connection, cluster, .. } = &mut self.servers;
        let mut comparison = Comparison {
            outbox,
            mode,
            bounds,
            unsent: &self.settled.unsent[outbox.place],
            receipts: &self.receipts,
            accepted_at: self.gaps.iter().find(|gap| gap.outbox_id == outbox.id).map(|gap| gap.accepted_at),
            is_rehearsal,
            pipeline: Pipeline::new(self.relay),
            findings: Findings { outbox: outbox.name.clone(), ..Findings::default() },
            unmended: BTreeSet::new(),
        };

        // A gap's rows that the selection leaves out must still be judged, to tell whether it is mended.
        let narrow = |scan| self.selection.narrow(outbox, scan);
        if self.is_for_gaps {
            scan = scan.matching(comparison.bounds.lowest().map(scan::written_since).as_deref());
        } else {
            scan = narrow(scan)?;
        }
        if let Some(pending) = outbox.config.pending.as_deref().filter(|_| is_rehearsal) {
            comparison.findings.pending = scan.clone().matching(Some(pending)).count(connection).await?;
            scan = scan.matching(Some(&format!("({pending}\n) IS NOT TRUE")));
        }
        let rows = scan.count(connection).await?;
        let scan = with_notes(outbox, scan, |scan| if self.is_for_gaps { narrow(scan) } else { Ok(scan) })?;

        let mut cleaner = Cleaner::new(primary, cluster, self.outboxes);
        // A gap's rows are tallied against the receipts too.
        let at_once = if self.gaps.is_empty() { ROWS_AT_ONCE } else { ROWS_AT_ONCE / 2 };
        let parts = rows.div_ceil(at_once);
        for part in 0..parts {
            // An order can cost the server a sort on its disk, so only what is sent has one.
            let (first_scan, scan) = match (parts, &publisher) {
                (1, Some(_)) => (scan.clone().unordered(), scan.clone()),
                (_, Some(_)) => (scan.clone().page(part, at_once), scan.clone().page(part, at_once)),
                (_, None) => (scan.clone().share(part, parts), scan.clone().share(part, parts)),
            };
            let Some(mut tallies) = comparison.tally(&first_scan, connection, cluster).await? else {
                continue;
            };
            let mut judge =
                |mapper: &mut _, row: &Row, notes: &Row| comparison.judge(&mut tallies, mapper, row, notes);
            if let Some(publisher) = &mut publisher {
                let committed = async |sent: Sent, publisher: &mut Publisher<'_>| {
                    *repaired += sent.events;
                    cleaner.clean_for(&mut publisher.sink, sent.rows).await
                };
                send_scan("repair", (outbox, &scan), connection, publisher, judge, committed).await?;
            } else {
                let (mut mapper, mut rows) = (outbox.mapper(), scan.rows(connection).await?);
                while rows.advance().await? {
                    judge(&mut mapper, &rows.row(), &rows.notes());
                }
            }
        }
        Ok(Outcome { findings: comparison.findings, unmended: comparison.unmended, is_rehearsal })
    }

    /// Also says whether the outbox has yet to start.
    async fn bounds(&mut self, outbox: &BoundOutbox, scan: &Scan<'_>) -> Result<(Bounds, bool)> {
        let rewrites = scan.table().rewrites(&mut self.servers.connection).await?;
        let stored =
            self.settled.state.iter().flat_map(|state| &state.outboxes).find(|stored| stored.id == outbox.id);
        let mut bounds = Bounds::new(self.snapshot.clone(), &outbox.config, stored, rewrites);
        for gap in self.gaps.iter().filter(|gap| gap.outbox_id == outbox.id) {
            if self.is_foreign(gap) {
                bounds.add_foreign_gap(gap);
            } else {
                bounds.add_gap(gap, &outbox.config, self.receipts.whole.contains(&gap.id));
            }
        }
        Ok((bounds, stored.is_none()))
    }
}

/// What the comparison of one outbox has come to.
pub struct Outcome {
    pub findings: Findings,
    pub unmended: BTreeSet<u32>,
    pub is_rehearsal: bool,
}
