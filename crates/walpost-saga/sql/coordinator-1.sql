-- Each form that a saga has had. A saga keeps the one that it began with.
CREATE TABLE walpost.saga_definitions (
    id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL,
    steps jsonb NOT NULL
);

-- Sagas in flight. Those that have ended move out, so that their number slows nothing.
CREATE TABLE walpost.saga_open (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    definition int NOT NULL,
    status text NOT NULL DEFAULT 'running',
    step text,
    input jsonb NOT NULL,
    results jsonb NOT NULL DEFAULT '{}',
    log jsonb NOT NULL DEFAULT '[]',
    started_at timestamptz NOT NULL DEFAULT now(),
    moved_at timestamptz NOT NULL DEFAULT now(),
    -- The state machine's own; NULL before its first move.
    state jsonb,
    -- When it must next be woken; NULL while it is stuck.
    due timestamptz DEFAULT now()
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000);
CREATE INDEX ON walpost.saga_open (due);

CREATE TABLE walpost.saga_ended (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    definition int NOT NULL,
    status text NOT NULL,
    step text,
    input jsonb NOT NULL,
    results jsonb NOT NULL,
    log jsonb NOT NULL,
    started_at timestamptz NOT NULL,
    moved_at timestamptz NOT NULL
);

CREATE VIEW walpost.saga_status AS
    SELECT id, name, definition, status, step, input, results, log, started_at, moved_at FROM walpost.saga_open
    UNION ALL TABLE walpost.saga_ended;

-- Starts a saga if the caller's transaction commits. USAGE on the schema is all that the caller needs.
CREATE FUNCTION walpost.start_saga(name text, input jsonb DEFAULT '{}') RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    latest int := (SELECT max(d.id) FROM walpost.saga_definitions AS d WHERE d.name = start_saga.name);
    -- A version 7 UUID: ids in the order of time keep the inserts together in an index.
    saga uuid := lpad(to_hex((date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0') || '7'
        || right(replace(gen_random_uuid()::text, '-', ''), 19);
BEGIN
    IF latest IS NULL THEN
        RAISE 'there is no saga "%"', name USING ERRCODE = 'undefined_object',
            HINT = 'Declare it in a [[saga]] section, and start walpost saga.';
    END IF;
    IF octet_length(input::text) > 262144 OR input @? 'strict $.**{101}' THEN
        RAISE 'a saga''s input may have 256 KiB and 100 levels' USING ERRCODE = 'program_limit_exceeded',
            HINT = 'Pass a reference to the data.';
    END IF;
    INSERT INTO walpost.saga_open (id, name, definition, input) VALUES (saga, name, latest, coalesce(input, 'null'));
    RETURN saga;
END $$;
