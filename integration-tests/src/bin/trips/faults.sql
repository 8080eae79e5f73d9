-- Wraps the example's airline in faults, and records what it has really done.
INSERT INTO flights SELECT 'F' || n, 1000000 FROM generate_series(0, 99) AS n;
CREATE TABLE effects (at timestamptz DEFAULT clock_timestamp(), saga uuid, effect text);

CREATE FUNCTION unreliable_airline(command jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    luck float8 := random();
BEGIN
    IF luck < 0.05 THEN RAISE 'refused'; END IF;
    IF luck < 0.15 THEN RAISE 'failed' USING ERRCODE = 'io_error'; END IF;
    IF luck < 0.1505 THEN PERFORM pg_sleep(1); END IF;
    INSERT INTO effects (saga, effect) VALUES ((command->>'saga')::uuid,
        CASE command->>'action' WHEN 'do' THEN 's' ELSE 'c' END || (command->>'step'));
    RETURN airline(command);
END $$;

-- For the outbox: some replies are lost, and some are sent twice.
CREATE FUNCTION garble() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF random() < 0.1 THEN
        INSERT INTO walpost.saga_outbox (topic, key, value) VALUES (NEW.topic, NEW.key, NEW.value);
    END IF;
    RETURN CASE WHEN random() > 0.03 THEN NEW END;
END $$;
