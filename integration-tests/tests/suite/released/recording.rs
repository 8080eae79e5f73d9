//! Puts a recording into a scene's servers. Only names, the server's identity, OIDs and places in the
//! WAL are replaced.

use integration_tests::*;
use serde_json::{Value, json};

use crate::changes::steps::run_sql;

/// From 1970 to 2000, where PostgreSQL's time starts.
const EPOCH_MICROSECONDS: u64 = 946_684_800_000_000;

/// This server's values for a checkpoint, by their JSON pointers.
const IDENTITIES: &str = "SELECT json_build_object(
        '/history/system', (SELECT system_identifier::text FROM pg_control_system()),
        '/server/started', pg_postmaster_start_time(),
        '/server/version', current_setting('server_version_num')::int,
        '/idle', slot.confirmed_flush_lsn,
        '/publication/oid', publication.oid::int8,
        '/publication/xmin', publication.xmin::text::int8,
        '/publication/owner', publication.pubowner::int8,
        '/outboxes/0/membership/table', entry.prrelid::int8,
        '/outboxes/0/membership/entries/0', entry.oid::int8,
        '/outboxes/0/since', slot.confirmed_flush_lsn)
    FROM pg_publication publication, pg_publication_rel entry, pg_replication_slots slot
    WHERE slot.slot_name = current_database()";

pub struct Recording<'a> {
    scene: &'a Scene,
    file: Value,
}

impl<'a> Recording<'a> {
    pub fn new(file: &str, scene: &'a Scene) -> Self {
        let recorded: Value = serde_json::from_str(file).unwrap();
        let renamed = file.replace(recorded["name"].as_str().unwrap(), &scene.name);
        Self { scene, file: serde_json::from_str(&renamed).unwrap() }
    }

    /// Makes the slot and, unless the relay found one in place, the publication.
    pub fn set_up_postgres(&self) {
        if let Some(comment) = self.file["comment"].as_str() {
            let sql = format!(
                "CREATE PUBLICATION $NAME FOR TABLE outbox WITH (publish = 'insert', publish_via_partition_root = true);
                COMMENT ON PUBLICATION $NAME IS '{comment}'"
            );
            run_sql(self.scene, &sql);
        }
        self.scene.db.run("SELECT pg_create_logical_replication_slot(current_database(), 'pgoutput')");
    }

    /// Makes and fills the relay's topics. Transaction `xid` stands in for the one that was sent.
    pub fn set_up_kafka(&self, xid: Option<&str>) {
        let sent = xid.map(|xid| Transaction::peek(self.scene, xid));
        for (suffix, records) in self.file["topics"].as_object().unwrap() {
            let topic = self.scene.own_topic(suffix);
            let setting =
                if suffix == "checkpoint" { ("cleanup.policy", "compact") } else { ("retention.ms", "-1") };
            self.scene.kafka.create_topic(&topic, 1, &[setting]);
            let records = records.as_array().unwrap().iter();
            let records: Vec<_> = records.map(|record| self.record(&topic, record, sent.as_ref())).collect();
            self.scene.kafka.produce(&records);
        }
    }

    fn record(&self, topic: &str, recorded: &Value, sent: Option<&Transaction>) -> Received {
        let mut key = recorded["key"].as_str().unwrap().to_owned();
        let mut value = recorded["value"].as_str().unwrap().to_owned();
        let mut headers = Vec::new();
        if key == "checkpoint" {
            value = self.checkpoint(&value, sent);
        }
        if let Some(letter) = recorded["headers"]["walpost.letter"].as_str() {
            let sent = sent.unwrap();
            let mut letter: Value = serde_json::from_str(letter).unwrap();
            key.replace_range(..16, &format!("{:016X}", sent.commit_lsn));
            letter["id"] = json!(key);
            sent.put_into(&mut letter["commit"]);
            headers.push(("walpost.letter".into(), Some(letter.to_string().into())));
        }
        Received {
            topic: topic.into(),
            key: Some(key.into()),
            value: Some(value.into()),
            headers,
            ..Received::default()
        }
    }

    fn checkpoint(&self, recorded: &str, sent: Option<&Transaction>) -> String {
        let mut checkpoint: Value = serde_json::from_str(recorded).unwrap();
        let identities: Value = serde_json::from_str(&self.scene.db.text(IDENTITIES)).unwrap();
        for (pointer, value) in identities.as_object().unwrap() {
            *checkpoint.pointer_mut(pointer).unwrap() = value.clone();
        }
        if let Some(sent) = sent {
            sent.put_into(&mut checkpoint["sent"]);
            checkpoint["idle"] = json!(sent.end_lsn);
        }
        checkpoint.to_string()
    }
}

/// A transaction as the slot tells of it.
struct Transaction {
    commit_lsn: u64,
    end_lsn: String,
    commit_time: u64,
    xid: u64,
}

impl Transaction {
    fn peek(scene: &Scene, xid: &str) -> Self {
        let sql = format!(
            "SELECT lsn, encode(data, 'hex') FROM pg_logical_slot_peek_binary_changes(current_database(), NULL, NULL,
                'proto_version', '1', 'publication_names', current_database()::text) WHERE xid::text = '{xid}'"
        );
        let messages = scene.db.try_rows(&sql).unwrap();
        // A Begin message has a tag, the commit's LSN and time, and the id.
        let begin = &messages[0][1];
        let number = |hex| u64::from_str_radix(hex, 16).unwrap();
        Self {
            commit_lsn: number(&begin[2..18]),
            end_lsn: messages.last().unwrap()[0].clone(),
            commit_time: number(&begin[18..34]) + EPOCH_MICROSECONDS,
            xid: number(&begin[34..]),
        }
    }

    fn put_into(&self, commit: &mut Value) {
        commit["commit_lsn"] = json!(format!("{:X}/{:X}", self.commit_lsn >> 32, self.commit_lsn as u32));
        commit["xid"] = json!(self.xid);
        commit["commit_time"] = json!(self.commit_time);
    }
}
