//! Accounts for the properties that have no counterpart in walpost's config.

use super::tracker::PropertyTracker;

/// By the start of their names, those that change the records.
const REFUSED: [(&str, &str); 7] = [
    ("column.mask.", "walpost does not mask columns"),
    ("column.truncate.", "walpost does not truncate columns"),
    ("converters", "walpost runs no custom converters"),
    ("post.processors", "walpost runs no post-processors"),
    (
        "snapshot.select.statement.overrides",
        "remove it, and set backfill = \"pending\" with its condition as pending",
    ),
    ("snapshot.include.collection.list", "remove it, and set backfill in each [[outbox]] section"),
    ("producer.override.interceptor.classes", "walpost runs no interceptors"),
];

/// Those that change only the schemas.
const SCHEMA_ONLY: [&str; 3] =
    ["column.propagate.source.type", "datatype.propagate.source.type", "schema.name.adjustment.mode"];

/// By the start of their names. The first match counts.
const IGNORED: [(&[&str], &str); 16] = [
    (&["name"], "a relay is named after its database and slot"),
    (&["tasks.max"], "one relay reads the slot, and any others stand by"),
    (&["heartbeat.", "topic.heartbeat."], "walpost moves an idle slot on by itself, and sends no heartbeats"),
    (&["provide.transaction.metadata", "topic.transaction"], "walpost sends no transaction topic"),
    (
        &["tombstones.on.delete", "skipped.operations", "skip.messages.", "replica.identity."],
        "walpost reads inserts only",
    ),
    (
        &["publication.autocreate.mode"],
        "a publication that exists is used as it is; otherwise walpost makes one for the outbox's inserts",
    ),
    (&["publish.via.partition.root"], "a partitioned outbox is always read through its root"),
    (
        &["slot.drop.on.stop"],
        "walpost never drops the slot when it stops; turn this off before stopping the connector",
    ),
    (
        &["schema.include", "schema.exclude", "schema.whitelist", "table.", "column."],
        "walpost reads only the tables and columns that this config names",
    ),
    (&["message.key.columns"], "the router sets the key"),
    (&["message.prefix."], "no transform decodes logical messages, and walpost does not send them undecoded"),
    (
        &["snapshot.", "incremental.", "signal.", "notification.", "read.only"],
        "backfill and `walpost replay` take the place of snapshots and signals",
    ),
    (
        &["errors.", "event.processing.", "retriable.", "slot.max.retries", "slot.retry."],
        "walpost retries what can pass; on_bad_event decides the rest",
    ),
    (
        &["max.", "poll.", "producer.", "status.update.", "transaction.boundary"],
        "walpost tunes its batches and commits by itself",
    ),
    (
        &["offset.", "offsets.", "flush.lsn.", "lsn.flush.", "schema.history.", "database.history."],
        "walpost keeps its own checkpoint",
    ),
    (
        &[
            "database.",
            "driver.",
            "include.",
            "hstore.",
            "field.name.",
            "schema.",
            "slot.",
            "topic.",
            "config.",
        ],
        "walpost has no such setting, and no event depends on it",
    ),
];

pub fn settle(tracker: &mut PropertyTracker, writes_schemas: bool) {
    for (start, why) in REFUSED {
        for name in tracker.under(start) {
            if tracker.peek(&name).is_some() {
                tracker.refuse(&name, why);
            }
        }
    }
    for name in SCHEMA_ONLY {
        if writes_schemas && tracker.peek(name).is_some_and(|text| text != "none") {
            tracker.refuse(
                name,
                "it changes the schemas that JsonConverter writes, and walpost does not follow it",
            );
        }
        tracker.ignore(name, "it changes no schema that is written");
    }
    if tracker
        .peek("skipped.operations")
        .is_some_and(|skipped| skipped.split(',').any(|operation| operation.trim() == "c"))
    {
        tracker.refuse("skipped.operations", "it skips inserts, which are the events");
    }
    for (starts, reason) in IGNORED {
        starts.iter().for_each(|start| tracker.ignore_under(start, reason));
    }
    tracker.ignore_under("", "walpost does not know it; check its spelling");
}
