//! Looks at the server each second, on a connection of its own. A shutdown ends this connection
//! first and so ends the session, which lets the walsender go whatever state Kafka is in.

use std::time::Duration;

use tokio::{
    sync::{Notify, watch},
    time::sleep,
};
use walpost_core::{Error, Result, guards::Observed};
use walpost_postgres::{Connection, catalog::Observer};

const EVERY: Duration = Duration::from_secs(1);

pub async fn run(
    connection: &mut Connection,
    observer: &Observer,
    pid: i32,
    look_now: &Notify,
    looks: watch::Sender<Observed>,
) -> Result<()> {
    let mut misses = 0;
    loop {
        tokio::select! {
            error = connection.closed() => return Err(error),
            () = look_now.notified() => {}
            () = sleep(EVERY) => {}
        }
        let seen = observer.observe(connection).await?;
        let reading = seen.slot.as_ref().is_some_and(|slot| slot.active_pid == Some(pid));
        misses = if reading { 0 } else { misses + 1 };
        // The server may have ended the stream without our hearing of it. If we do hear, it says why.
        if misses > 2 {
            return Err(Error::transient("the server has ended the replication connection"));
        }
        looks.send_replace(seen);
    }
}
