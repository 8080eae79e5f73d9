//! The checks of the server, the role, the slot, the publication and each outbox.

use walpost_core::{
    Error, Record, Result,
    guards::{Alarm, Observed},
    outbox::Outbox,
};
use walpost_kafka::{Cluster, checkpoints};
use walpost_postgres::{
    Connection, Leader, Lineage, Primary,
    catalog::{Observer, Settings},
    publication, slot,
};

use super::{Checklist, Samples};
use crate::{
    Relay,
    prepared::Prepared,
    seat::{Desk, onlooker_alarms},
    session::{plan, require_logged},
};

const SAMPLE_ROWS: usize = 100;

/// A server that has passed enough for the start to be rehearsed.
pub struct Server {
    primary: Primary,
    connection: Connection,
    lineage: Lineage,
}

pub async fn check(relay: &Relay, list: &mut Checklist) -> (Option<Server>, Samples) {
    let mut samples = Samples::new();
    let outcome = check_server(relay, &mut samples, list).await;
    (list.require("postgres", outcome).flatten(), samples)
}

async fn check_server(relay: &Relay, samples: &mut Samples, list: &mut Checklist) -> Result<Option<Server>> {
    let postgres = (relay.postgres)()?;
    let (primary, mut connection) = Primary::find(&postgres).await?;
    let version = format!("{}.{}", primary.server.major(), primary.server.version % 10_000);
    list.ok(
        "postgres",
        format!(
            "connected to PostgreSQL {version}, database {}, as {}",
            postgres.database(),
            postgres.user()
        ),
    );
    let settings = Settings::read(&mut connection).await?;
    if list.require("settings", settings.require_fit(&primary)).is_some() {
        list.ok("settings", "wal_level is logical");
    }
    settings.doubts(&primary).into_iter().for_each(|doubt| list.warn("settings", doubt));
    let lineage = list.require("replication", Lineage::of(&primary).await);
    if lineage.is_some() {
        list.ok("replication", "a replication connection works");
    }

    let mut all_fit = true;
    for outbox in &relay.outboxes {
        let outcome = check_outbox(relay, &primary, &mut connection, outbox, samples, list).await;
        all_fit &= list.require("outbox", outcome).is_some();
    }
    let seen = Observer::without_history(&primary, &relay.outboxes).observe(&mut connection).await?;
    list.require("outbox", require_logged(&seen));
    check_slot(&primary, &settings, &seen, list);
    match publication::mending_sql(&postgres, &seen, &relay.outboxes).as_slice() {
        [] => list.ok("publication", format!("publication {} carries every outbox", postgres.publication)),
        statements
            if all_fit
                && list
                    .require(
                        "publication",
                        publication::rehearse(&mut connection, &postgres, statements).await,
                    )
                    .is_some() =>
        {
            list.ok(
                "publication",
                format!("this role may run what the publication still needs: {}", statements.join(" ")),
            );
        }
        _ => {}
    }
    Ok(lineage.map(|lineage| Server { primary, connection, lineage }))
}

async fn check_outbox(
    relay: &Relay,
    primary: &Primary,
    connection: &mut Connection,
    outbox: &Outbox,
    samples: &mut Samples,
    list: &mut Checklist,
) -> Result<()> {
    let prepared = Prepared::all(connection, primary, std::slice::from_ref(outbox)).await?.remove(0);
    list.ok("outbox", format!("the mapping fits {}", prepared.name));
    let scan = match prepared.scan("sampling, backfill, replay and verify") {
        Ok(scan) => scan.limit(SAMPLE_ROWS),
        Err(error) => {
            prepared.table.iter().for_each(|_| list.warn("rows", error.clone()));
            return Ok(());
        }
    };
    if let Some(pending) = &outbox.pending {
        let tried =
            async { scan.clone().matching(Some(pending)).limit(0).rows(connection).await?.advance().await };
        tried.await.map_err(|error| error.help("correct the SQL in `pending`"))?;
    }
    let kafka = (relay.kafka)().ok();
    let admits = |topic: &str| {
        kafka.as_ref().map_or_else(|| walpost_core::check_topic(topic), |kafka| kafka.admits(topic))
    };
    let (mut mapper, mut record, mut rows) =
        (prepared.mapper(), Record::default(), scan.rows(connection).await?);
    let (mut good, mut bad) = (0, None);
    while rows.advance().await? {
        match mapper
            .map(&rows.row(), &mut record)
            .map_err(|bad| bad.0)
            .and_then(|event| event.then(|| admits(&record.topic)).transpose())
        {
            Ok(Some(())) => {
                let largest = samples.entry(record.topic.clone()).or_default();
                (good, *largest) = (good + 1, record.size().max(*largest));
            }
            Ok(None) => {}
            Err(why) => {
                bad = bad.or_else(|| {
                    Some(format!(
                        "event {} of {} could not be sent: {why}",
                        mapper.describe(&rows.row()),
                        prepared.name
                    ))
                })
            }
        }
    }
    match bad {
        Some(bad) => drop(list.require::<()>(
            "rows",
            Err(Error::config(bad).help("mend the mapping, or leave such rows out with `filter`")),
        )),
        None if good > 0 => {
            list.ok("rows", format!("{good} sample rows of {} map to records", prepared.name))
        }
        None => {
            list.ok("rows", format!("{} has no rows to sample, so its topics are not checked", prepared.name))
        }
    }
    Ok(())
}

fn check_slot(primary: &Primary, settings: &Settings, seen: &Observed, list: &mut Checklist) {
    let name = &primary.postgres.slot;
    let more_slots = "drop an unused slot (see pg_replication_slots), or raise max_replication_slots and restart PostgreSQL";
    match &seen.slot {
        Some(found) if list.require("slot", slot::require_usable(found, &primary.postgres)).is_some() => {
            list.ok("slot", format!("slot {name} exists"))
        }
        Some(_) => {}
        None if settings.free_slots == 0 => drop(
            list.require::<()>("slot", Err(Error::config("no replication slot is free").help(more_slots))),
        ),
        None => list.ok("slot", format!("slot {name} does not exist yet, and there is room for it")),
    }
    if settings.free_slots == u32::from(seen.slot.is_none()) {
        list.warn(
            "slot",
            Error::config("no slot is to spare, and a preview or a resumed backfill needs one")
                .help(more_slots),
        );
    }
    if settings.max_slot_wal_keep_size == "-1" {
        let doubt = Error::config(
            "max_slot_wal_keep_size sets no limit, so a relay that stays down can fill the disk",
        );
        list.warn("slot", doubt.help("alert on walpost_retained_wal_bytes, or set a limit; past it the slot is lost, and only retained rows can be repaired"));
    }
    if let Some(headroom) =
        seen.slot.as_ref().and_then(|slot| slot.headroom).filter(|headroom| *headroom < 256 << 20)
    {
        let doubt = Error::config(format!(
            "after {} MB more WAL, PostgreSQL may invalidate the slot",
            headroom.max(0) >> 20
        ));
        list.warn("slot", doubt.help("let the relay catch up, or raise max_slot_wal_keep_size"));
    }
    let lost = |why: &str| {
        Error::config(format!("this server has standbys, and a failover would lose the slot: {why}"))
    };
    match (primary.server.major(), &seen.slot) {
        _ if settings.standbys == 0 => list.ok("failover", "there is no standby to fail over to"),
        (..17, _) => list.warn("failover", lost("PostgreSQL copies slots from 17 on").help("have your failover manager keep the slot, and keep outbox rows for `walpost verify --repair`")),
        (_, Some(slot)) if !slot.failover => list.warn("failover", lost("it is no failover slot").help(format!(
            "with the relay stopped, run ALTER_REPLICATION_SLOT {name} (FAILOVER true) on a connection with replication=database"
        ))),
        _ => list.ok("failover", "the slot is a failover slot; each standby needs sync_replication_slots = on"),
    }
}

/// Rehearses the start against the stored checkpoint.
pub async fn check_start(
    relay: &Relay,
    Server { primary, connection, lineage }: Server,
    cluster: Option<Cluster>,
    list: &mut Checklist,
) {
    let Some(cluster) = cluster else { return };
    let observer = Observer::new(&primary, lineage, &cluster.kafka.name, &relay.outboxes);
    let mut desk = Desk { primary, connection, observer, cluster };
    let rehearsed = async {
        let running = Leader::holder(&mut desk.connection, &desk.primary.postgres.slot).await?.is_some();
        let (seen, stored) = (desk.observe().await?, checkpoints::peek(&desk.cluster).await?.stored);
        match onlooker_alarms(&stored, &seen, running).as_slice() {
            [] if running => Ok("a relay is at work, and no guard raises an alarm"),
            [] => plan(relay, &mut desk, &stored).await.map(|_| "a relay could start"),
            alarms => Err(Alarm::stop(alarms, &seen)),
        }
    };
    list.require("start", rehearsed.await).into_iter().for_each(|verdict| list.ok("start", verdict));
}
