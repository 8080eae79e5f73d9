//! The set-ups and the operator's steps that the tests of changes share.

use std::{fmt::Debug, ops::RangeInclusive, thread};

use integration_tests::*;
use serde_json::Value;

/// The config for both of [`two_tables`].
pub const BOTH: &str = "[[outbox]]\n[[outbox]]\ntable = 'later'";
/// A condition that makes a scan wait at row 50 between [`block`] and [`unblock`].
pub const WAITS: &str = "id <> 50 OR pg_advisory_xact_lock_shared(1) IS NOT NULL";

/// Whom walpost connects as.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Owner,
    /// It may replicate and read, and owns nothing.
    LeastRights,
}

/// What the application does with the rows that it inserts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rows {
    Kept,
    DeletedAtOnce,
}

/// How the relay stands while something is changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Relay {
    Running,
    Down,
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Owner, Self::LeastRights];

    /// On the shared servers, after `ddl`.
    pub fn scene(self, ddl: &str) -> Scene {
        let mut scene = Scene::new(ddl);
        if self == Self::LeastRights {
            let name = &scene.name;
            scene.db.run(&format!(
                "CREATE ROLE {name} LOGIN REPLICATION PASSWORD 'p';
                GRANT SELECT ON ALL TABLES IN SCHEMA public TO {name};
                ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {name};
                ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {name};
                CREATE PUBLICATION {name} FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root = true)"
            ));
            scene.url = format!("postgres://{name}:p@127.0.0.1:{}/{name}", scene.postgres.port);
        }
        scene
    }
}

impl Relay {
    pub const BOTH: [Self; 2] = [Self::Running, Self::Down];

    /// Does the first start, and leaves the relay as `self` says.
    #[track_caller]
    pub fn begin(self, scene: &Scene) -> Option<Process> {
        match self {
            Self::Running => Some(scene.relay(&[])),
            Self::Down => {
                scene.drain(&[]);
                None
            }
        }
    }
}

/// Runs the cases side by side, each in a thread that is named after it.
pub fn each<T: Debug + Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        for case in cases {
            let name = format!("{} {case:?}", thread::current().name().unwrap_or_default());
            thread::Builder::new().name(name).spawn_scoped(scope, || test(case)).unwrap();
        }
    });
}

/// `outbox` and `later`, whose events go to one topic with one key.
pub fn two_tables() -> String {
    format!("{OUTBOX}; CREATE TABLE later (LIKE outbox INCLUDING ALL)")
}

/// For a test that leaves a transaction open, which would stall the other tests' new slots.
pub fn on_its_own_server(ddl: &str) -> Scene {
    Scene::on(Postgres::start_with(&[]), Kafka::shared(), ddl)
}

/// Runs `sql`, in which `$NAME` is the scene's name.
#[track_caller]
pub fn run_sql(scene: &Scene, sql: &str) {
    scene.db.run(&sql.replace("$NAME", &scene.name));
}

/// Commits these events in one transaction, and returns its id.
#[track_caller]
pub fn commit(scene: &Scene, table: &str, ids: RangeInclusive<i64>, rows: Rows) -> String {
    let (first, last) = ids.into_inner();
    let mut sql = format!("INSERT INTO {table} (id) SELECT generate_series({first}, {last});");
    if rows == Rows::DeletedAtOnce {
        sql += &format!("DELETE FROM {table} WHERE id BETWEEN {first} AND {last};");
    }
    scene.db.text(&format!("{sql} SELECT pg_current_xact_id()"))
}

pub fn block(scene: &Scene) {
    scene.db.run("SELECT pg_advisory_lock(1)");
}

pub fn unblock(scene: &Scene) {
    scene.db.run("SELECT pg_advisory_unlock(1)");
}

/// Waits until a statement that holds `text` waits for [`unblock`], and returns its backend's pid.
#[track_caller]
pub fn blocked(scene: &Scene, text: &str) -> String {
    let sql = format!(
        "SELECT pid FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event = 'advisory' AND strpos(query, '{text}') > 0"
    );
    let mut pid = None;
    eventually("the statement waits", || {
        pid = scene.db.column(&sql).pop();
        pid.is_some()
    });
    pid.unwrap()
}

/// Demands exit 3 of the running relay, or else of a new one.
#[track_caller]
pub fn halts(scene: &Scene, relay: Option<Process>) -> Finished {
    relay.unwrap_or_else(|| scene.spawn(&["run", "--drain"])).wait().exits(3)
}

/// Has the running relay, or else a new one, deliver all that is committed and exit 0.
#[track_caller]
pub fn delivers(scene: &Scene, relay: Option<Process>) -> Finished {
    let Some(mut relay) = relay else { return scene.drain(&[]) };
    let end = scene.db.wal_end();
    eventually("the slot has caught up", || scene.confirmed() >= Some(end) || !relay.is_running());
    relay.stop()
}

/// Runs a command until it exits 0, with the SQL that it asks for in between.
#[track_caller]
pub fn obeying(scene: &Scene, arguments: &[&str]) -> Finished {
    for _ in 0..3 {
        let finished = scene.walpost(arguments);
        if finished.code == 0 {
            return finished;
        }
        let refusal = finished.exits(2).stderr;
        let help = refusal.lines().find_map(|line| line.trim().strip_prefix("help: "));
        let sql = help.and_then(|help| help.split_once("run: "));
        scene.db.run(sql.unwrap_or_else(|| panic!("there is no SQL to run in:\n{refusal}")).1);
    }
    scene.walpost(arguments).exits(0)
}

/// Demands that plain `recover` is not enough, and accepts the gap.
#[track_caller]
pub fn accept_gap(scene: &Scene) {
    assert_ne!(scene.walpost(&["recover"]).code, 0, "recover went on without consent");
    obeying(scene, &["recover", "--accept-gap"]);
}

#[track_caller]
pub fn open_gaps(scene: &Scene) -> Vec<Value> {
    scene.walpost(&["gaps", "list", "--json"]).exits(0).json().as_array().unwrap().clone()
}

#[track_caller]
pub fn assert_no_gap(scene: &Scene) {
    assert_eq!(open_gaps(scene), [] as [Value; 0]);
}

/// The outboxes of the open gaps that the transaction lies in, sorted.
#[track_caller]
pub fn gaps_around(scene: &Scene, xid: &str) -> Vec<String> {
    let visible = |bound: &Value| {
        bound["snapshot"].as_str().is_some_and(|snapshot| {
            scene.db.text(&format!("SELECT pg_visible_in_snapshot('{xid}', '{snapshot}')")) == "t"
        })
    };
    let mut gaps = open_gaps(scene);
    gaps.retain(|gap| !visible(&gap["from"]) && visible(&gap["until"]));
    let mut outboxes: Vec<_> = gaps.iter().map(|gap| gap["outbox"].as_str().unwrap().to_owned()).collect();
    outboxes.sort();
    outboxes
}

/// Demands that a repair closes every gap, and leaves each of `ids` in Kafka once.
#[track_caller]
pub fn repairs_to(scene: &Scene, ids: RangeInclusive<i64>) {
    scene.walpost(&["verify", "--repair"]).exits(0);
    assert_eq!(sorted_ids(scene), Vec::from_iter(ids));
    assert_no_gap(scene);
}

pub fn sorted_ids(scene: &Scene) -> Vec<i64> {
    let mut ids = scene.ids();
    ids.sort_unstable();
    ids
}

/// Those of the scene's database, sorted.
pub fn slot_names(scene: &Scene) -> Vec<String> {
    scene.db.column(
        "SELECT slot_name FROM pg_replication_slots WHERE database = current_database() AND NOT temporary ORDER BY 1",
    )
}
