-- Three airlines. Each would have its own database, with these tables and this function.
CREATE TABLE flights (flight text PRIMARY KEY, free int NOT NULL);
CREATE TABLE seats (
    booking bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    flight text NOT NULL REFERENCES flights,
    trip uuid NOT NULL
);

-- It need not look out for repeats, or for a cancellation of what was never booked.
CREATE FUNCTION airline(command jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    wanted text := command->'input'->>(command->>'step');
    booked bigint;
BEGIN
    IF command->>'action' = 'compensate' THEN
        DELETE FROM seats WHERE booking = (command->'result'->>'booking')::bigint;
        UPDATE flights SET free = free + 1 WHERE flight = wanted;
        RETURN NULL;
    END IF;
    UPDATE flights SET free = free - 1 WHERE flight = wanted AND free > 0;
    IF NOT FOUND THEN
        RAISE 'flight % is full', wanted;
    END IF;
    INSERT INTO seats (flight, trip) VALUES (wanted, (command->>'saga')::uuid) RETURNING booking INTO booked;
    RETURN jsonb_build_object('booking', booked);
END $$;

-- The travel agency.
CREATE TABLE trips (id int PRIMARY KEY, saga uuid NOT NULL);
