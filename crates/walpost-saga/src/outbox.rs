//! The table that commands and replies leave through, and the relay that empties it.
//!
//! That relay has a slot of its own and runs inside each coordinator and participant, so that a
//! saga needs no other process. Those on one database elect one of them, as any relays do.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use walpost_core::{
    Error, Result,
    outbox::{Outbox, OutboxConfig},
};
use walpost_inbox::Schema;
use walpost_postgres::{Connection, Primary};
use walpost_relay::{Relay, retrying};

const SCHEMA: Schema = Schema { part: "saga outbox", migrations: &[include_str!("../sql/outbox-1.sql")] };

/// A message that Kafka refuses is set aside: its step times out, and other sagas go on.
pub const SECTION: &str = r#"table = "walpost.saga_outbox"
topic = "{topic}"
key = "{key}"
value = "{value}"
headers = { id = "{id}" }
backfill = "all"
after_delivery = "delete"
on_bad_event = "dead-letter"
"#;

/// The relay for sagas, on the servers of `base`, with `_saga` after its slot and its name.
pub fn relay(base: &Relay) -> Result<Relay> {
    let section: OutboxConfig = toml::from_str(SECTION).expect("the section is valid");
    let (postgres, kafka) = (base.postgres.clone(), base.kafka.clone());
    let too_long =
        |why: String| Error::config(why).help("sagas add _saga to the slot and the name; shorten it");
    Ok(Relay {
        outboxes: vec![Outbox::try_from(section)?],
        postgres: Arc::new(move || {
            let mut postgres = postgres()?;
            postgres.publication = format!("{}_saga", postgres.slot);
            postgres.slot = postgres.publication.parse().map_err(too_long)?;
            Ok(postgres)
        }),
        kafka: Arc::new(move || {
            let mut kafka = kafka()?;
            kafka.name = format!("{}_saga", kafka.name).parse().map_err(too_long)?;
            Ok(kafka)
        }),
        ..base.clone()
    })
}

/// Installs the outbox and `schema`, and then does `rest`. It tries until `stop` is cancelled.
pub(crate) async fn install(
    relay: &Relay,
    schema: &Schema,
    stop: &CancellationToken,
    mut rest: impl AsyncFnMut(&mut Connection) -> Result<()>,
) -> Result<()> {
    let attempts = retrying(stop, async |_| {
        let (_, mut connection) = Primary::find(&(relay.postgres)()?).await?;
        SCHEMA.install(&mut connection).await?;
        schema.install(&mut connection).await?;
        rest(&mut connection).await
    });
    stop.run_until_cancelled(attempts).await.transpose().map(drop)
}
