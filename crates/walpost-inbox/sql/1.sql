-- How far each partition is applied. A row changes in the transaction that applies its records.
CREATE TABLE walpost.inbox_offsets (
    group_id text,
    topic text,
    partition int,
    -- Kafka's id of the topic. A topic that is made again under the same name has another.
    topic_id text NOT NULL,
    next_offset bigint NOT NULL,
    -- Why the record at next_offset does not apply, while it stops the partition.
    error text,
    PRIMARY KEY (group_id, topic, partition)
) WITH (fillfactor = 20);

-- The events that were applied. The scope is a hash of the group and the topic.
CREATE TABLE walpost.inbox_seen (
    scope bigint,
    expires_at timestamptz NOT NULL,
    event_id bytea,
    PRIMARY KEY (scope, event_id)
);

CREATE TABLE walpost.inbox_dead_letters (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    set_aside_at timestamptz NOT NULL DEFAULT now(),
    group_id text NOT NULL,
    topic text NOT NULL,
    partition int NOT NULL,
    "offset" bigint NOT NULL,
    key bytea,
    value bytea,
    -- The text of a JSON object, as bytes, since the database's encoding may be what refused it.
    headers bytea NOT NULL,
    error text NOT NULL
);
