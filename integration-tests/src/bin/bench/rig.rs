//! The servers and the data that all parts share.

use std::{cell::Cell, fs, sync::Arc};

use integration_tests::{Kafka, Postgres, Scene};

/// Debezium's usual table. It has no index, so that filling it is quick.
pub const TABLE: &str = "CREATE TABLE outbox (id uuid NOT NULL DEFAULT gen_random_uuid(), aggregatetype varchar(255) NOT NULL
    DEFAULT current_database(), aggregateid varchar(255) NOT NULL, type varchar(255) NOT NULL DEFAULT 'OrderPlaced', payload jsonb)";

/// With its id, key and type, event number `n` comes to about 360 bytes.
pub const EVENT: &str = "'order-' || n % 10007, jsonb_build_object('orderId', n, 'customer', md5(n::text), 'total', n % 9973 / 7.0::float8,
    'currency', 'EUR', 'lines', jsonb_build_array(jsonb_build_object('sku', md5((n + 1)::text), 'quantity', n % 5 + 1),
    jsonb_build_object('sku', md5((n + 2)::text), 'quantity', n % 3 + 1)), 'note', md5((n + 3)::text))";

pub const PARTITIONS: i32 = 6;

pub struct Rig {
    pub postgres: Arc<Postgres>,
    pub kafka: Arc<Kafka>,
}

/// Events that wait in a slot, which each run reads a copy of.
pub struct Backlog {
    pub scene: Scene,
    pub events: u64,
    pub end: String,
    copies: Cell<u32>,
}

impl Rig {
    pub fn start() -> Self {
        // Nothing but the reader may work while it is timed.
        let postgres = Postgres::start_with(&[
            "autovacuum = off",
            "checkpoint_timeout = 1d",
            "max_wal_size = 100GB",
            "shared_buffers = 1GB",
        ]);
        // The ceiling's reader knows no passwords.
        let rules = postgres.dir.join("data/pg_hba.conf");
        fs::write(
            &rules,
            format!("host all ceiling 127.0.0.1/32 trust\n{}", fs::read_to_string(&rules).unwrap()),
        )
        .unwrap();
        postgres.db("postgres").run("CREATE ROLE ceiling LOGIN REPLICATION; SELECT pg_reload_conf()");
        let rig = Self { postgres, kafka: Kafka::start_with(1, false, &[]) };
        let warm_up = rig.backlog(TABLE, 500_000, 100, EVENT);
        for _ in 0..4 {
            warm_up.relay(&[]);
        }
        rig
    }

    pub fn scene(&self, ddl: &str) -> Scene {
        let scene = Scene::on(self.postgres.clone(), self.kafka.clone(), ddl);
        self.kafka.create_topic(&scene.topic(), PARTITIONS, &[]);
        scene
    }

    /// Leaves the disk and the server with nothing left to do.
    pub fn settle(&self) {
        settle(&self.postgres);
    }

    /// `values` gives the key and the payload of event number `n`.
    pub fn backlog(&self, ddl: &str, events: u64, per_transaction: u64, values: &str) -> Backlog {
        let insert = format!("INSERT INTO outbox (aggregateid, payload) SELECT {values} $EACH");
        Backlog::new(self.scene(ddl), events, per_transaction, &insert)
    }
}

impl Backlog {
    /// `write` is PL/pgSQL that writes one event for each `n`, with `$EACH` in place of its FROM clause.
    pub fn new(scene: Scene, events: u64, per_transaction: u64, write: &str) -> Self {
        scene
            .db
            .run(&format!("CREATE PUBLICATION {} FOR TABLE outbox WITH (publish = 'insert')", scene.name));
        scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
        scene.db.run("SET synchronous_commit = off");
        let first = format!("batch * {per_transaction}");
        let each = write
            .replace("$EACH", &format!("FROM generate_series({first}, {first} + {per_transaction} - 1) n"));
        scene.db.run(&format!(
            "DO $do$ BEGIN FOR batch IN 0..{} LOOP {each}; COMMIT; END LOOP; END $do$",
            events / per_transaction - 1
        ));
        settle(&scene.postgres);
        Self { end: scene.db.text("SELECT pg_current_wal_lsn()"), scene, events, copies: Cell::new(0) }
    }

    /// Runs `reader` on a fresh copy of the slot, and with an empty topic.
    pub fn with_slot<T>(&self, reader: impl FnOnce(&str) -> T) -> T {
        let (scene, slot) =
            (&self.scene, format!("{}_{}", self.scene.name, self.copies.replace(self.copies.get() + 1)));
        scene.db.run(&format!("SELECT pg_copy_logical_replication_slot(current_database(), '{slot}')"));
        let outcome = reader(&slot);
        scene.drop_slot_named(&slot);
        // With this run's mark, the next would look like the same relay on another slot.
        scene.db.run(&format!(
            "COMMENT ON PUBLICATION {} IS NULL; SELECT lo_unlink(oid) FROM pg_largeobject_metadata",
            scene.name
        ));
        scene.kafka.empty(&scene.topic());
        outcome
    }
}

fn settle(postgres: &Postgres) {
    postgres.db("postgres").run("CHECKPOINT");
    std::process::Command::new("sync").status().unwrap();
}
