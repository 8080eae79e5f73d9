//! The leader lock: an advisory lock on the replication connection, so that whoever loses the
//! stream loses the lock with it. The slot cannot elect a leader, since it is free while it is
//! created and during a backfill.

use std::time::Duration;

use tokio::time::sleep;
use walpost_core::{Error, Lsn, Result, SlotName, checkpoint::History};

use crate::{Connection, Postgres, Primary, literal};

/// Has the server end the session of a leader that is frozen or cut off, whether it is streaming,
/// idle or creating a slot.
const TIMEOUTS: &str = "SET wal_sender_timeout = '15s'; SET idle_session_timeout = '15s';
    SET idle_in_transaction_session_timeout = '15s'";
const PING_EVERY: Duration = Duration::from_secs(2);
/// "walp" in ASCII.
const LOCK_CLASS: i32 = 0x7761_6c70;

pub struct Leader {
    pub(crate) connection: Connection,
    pub primary: Primary,
}

impl Leader {
    /// Waits for the lock, calling `waiting` each time that another copy holds it.
    ///
    /// It polls, because a blocked `pg_advisory_lock` would hold a snapshot and keep vacuum back.
    pub async fn elect(
        primary: Primary,
        every: Duration,
        mut waiting: impl FnMut() -> Result<()>,
    ) -> Result<Self> {
        let mut connection = primary.connect_for_replication().await?;
        connection.query(TIMEOUTS).await?;
        // Not every platform has this one.
        connection.query("SET client_connection_check_interval = '1s'").await.ok();
        let attempt = format!(
            "SELECT json_build_array(pg_try_advisory_lock({LOCK_CLASS}, {}), current_setting('default_transaction_read_only')::bool)",
            lock_key(&primary.postgres.slot)
        );
        loop {
            match connection.json(&attempt).await? {
                (_, true) if primary.must_be_writable() => return Err(turned_read_only()),
                (true, _) => return Ok(Self { connection, primary }),
                (false, _) => waiting()?,
            }
            sleep(every).await;
        }
    }

    /// The process that holds the lock for `slot`, as a SQL expression.
    pub fn holder_sql(slot: &SlotName) -> String {
        format!(
            "(SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = 2
                AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
                AND classid = {LOCK_CLASS} AND objid = {}::oid)",
            lock_key(slot)
        )
    }

    pub async fn is_elected(connection: &mut Connection, slot: &SlotName) -> Result<bool> {
        connection.json(&format!("SELECT to_json({} IS NOT NULL)", Self::holder_sql(slot))).await
    }

    pub fn pid(&self) -> i32 {
        self.connection.pid
    }

    /// Runs `work` while keeping the lock alive, and gives it up if the lock is lost.
    pub async fn holding<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            tokio::select! {
                outcome = &mut work => return outcome,
                error = self.connection.closed() => return Err(error),
                () = sleep(PING_EVERY) => {}
            }
            self.connection.query("SELECT").await?;
        }
    }

    pub async fn lineage(&mut self) -> Result<Lineage> {
        Lineage::read(&mut self.connection, &self.primary.postgres.slot).await
    }
}

/// Which history a server is on, and where it left earlier ones.
#[derive(Clone, Debug)]
pub struct Lineage {
    pub history: History,
    pub forks: Vec<(u32, Lsn)>,
}

impl Lineage {
    /// For one who has no replication connection, and compares no positions.
    pub fn unknown(postgres: &Postgres) -> Self {
        let history = History {
            system: String::new(),
            timeline: 0,
            database: postgres.database().into(),
            slot: postgres.slot.clone(),
        };
        Self { history, forks: Vec::new() }
    }

    /// Needs a replication connection.
    pub async fn read(connection: &mut Connection, slot: &SlotName) -> Result<Self> {
        let identity = connection.query("IDENTIFY_SYSTEM").await?;
        let cell = |at: usize| identity.get(at).cloned().flatten().unwrap_or_default();
        let timeline = cell(1).parse().map_err(|_| Error::transient("IDENTIFY_SYSTEM named no timeline"))?;
        let mut forks = Vec::new();
        if timeline > 1 {
            let file = match connection.query(&format!("TIMELINE_HISTORY {timeline}")).await {
                // Some restores leave the file out. Then no earlier timeline counts as ours.
                Err(error) if error.is("58P01") => None,
                answer => answer?.pop().flatten(),
            };
            let fork = |line: &str| {
                let mut fields = line.split_whitespace();
                Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
            };
            forks = file.unwrap_or_default().lines().filter_map(fork).collect();
        }
        Ok(Self {
            history: History { system: cell(0), timeline, database: cell(3), slot: slot.clone() },
            forks,
        })
    }
}

fn lock_key(slot: &SlotName) -> String {
    format!("hashtext({})", literal(&slot.to_string()))
}

pub(crate) fn turned_read_only() -> Error {
    Error::transient("the server has turned read-only, so walpost looks for the primary again")
}
