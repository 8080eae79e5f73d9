//! Shows the records that would be sent, from a temporary slot and with no Kafka.

use std::ops::ControlFlow;

use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use walpost_core::{Error, Lsn, Record, Result, ledger::Ledger, reading::Reading};
use walpost_postgres::{
    Leader, Primary,
    catalog::Settings,
    publication,
    stream::{Event, Stream},
};

use crate::{
    Relay,
    decoder::{Change, Decoder},
    prepared::Prepared,
};

const PREFIX: &str = "walpost_preview_";

impl Relay {
    /// Calls `show` with each record until it breaks or `stop` comes.
    pub async fn preview(
        &self,
        stop: &CancellationToken,
        show: impl FnMut(&Record) -> ControlFlow<()>,
    ) -> Result<()> {
        let (mut primary, mut connection) = Primary::find(&(self.postgres)()?).await?;
        Settings::read(&mut connection).await?.require_fit(&primary)?;
        let outboxes = Prepared::all(&mut connection, &primary, &self.outboxes).await?;
        let own = format!("{PREFIX}{}", connection.pid);
        primary.postgres.slot = own.parse().map_err(Error::config)?;
        // Before a first start there is no publication, and the relay's is not ours to make.
        let borrowed = publication::setup_sql(&mut connection, &primary, &self.outboxes).await?.is_empty();
        if !borrowed {
            publication::remove_orphans(&mut connection, PREFIX).await?;
            primary.postgres.publication = own.clone();
            let statements = publication::setup_sql(&mut connection, &primary, &self.outboxes).await?;
            publication::mend(&mut connection, &primary.postgres, &statements).await.map_err(|error| {
                error.help("a preview needs a publication: have the one from `walpost init --sql` made, or connect as the table's owner")
            })?;
        }
        let shown = stop.run_until_cancelled(async {
            let mut reader = Leader::elect(primary, Default::default(), || Ok(())).await?;
            reader.create_temporary_slot().await?;
            let stream = reader.stream().await?;
            info!("waiting for events; nothing is sent");
            follow(stream, &outboxes, show).await
        });
        let shown = shown.await.unwrap_or(Ok(()));
        if borrowed { shown } else { shown.and(publication::remove(&mut connection, &own).await) }
    }
}

async fn follow(
    mut stream: Stream,
    outboxes: &[Prepared],
    mut show: impl FnMut(&Record) -> ControlFlow<()>,
) -> Result<()> {
    let (mut decoder, mut reading) = (Decoder::new(outboxes), Reading::new(Lsn::default(), None));
    let (mut record, mut ledger) = (Record::default(), Ledger::default());
    loop {
        for event in stream.next().await? {
            let data = match event? {
                Event::Data(data) => data,
                Event::Keepalive { lsn, .. } => {
                    reading.keepalive(lsn).ok();
                    continue;
                }
                Event::Warning(_) => continue,
            };
            match decoder.decode(&data)? {
                Change::Begin(transaction) => drop(reading.begin(transaction)),
                Change::Commit(end) => reading.commit(end),
                Change::Foreign => drop(reading.change()),
                Change::Ours(target, mut row) => {
                    row.commit = reading.change();
                    let mapped = target.mapper.map(&row, &mut record).map_err(|bad| bad.0);
                    match mapped.and_then(|event| {
                        if event {
                            walpost_core::check_topic(&record.topic).map(|()| true)
                        } else {
                            Ok(false)
                        }
                    }) {
                        Ok(true) if show(&record).is_break() => return Ok(()),
                        Ok(_) => {}
                        Err(why) => warn!(
                            "event {} of {} could not be sent: {why}",
                            target.mapper.describe(&row),
                            target.mapper.outbox.source
                        ),
                    }
                }
                Change::Described | Change::Nothing => {}
            }
        }
        // Nothing is owed to anyone, so the slot need hold no WAL.
        ledger.seal(reading.through().unwrap_or_default());
        ledger.acknowledged().into_iter().for_each(|empty| stream.confirm(ledger.stored(empty)));
    }
}
