-- Commands and replies on their way to Kafka. A row is deleted once it is there.
CREATE TABLE walpost.saga_outbox (
    position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    topic text NOT NULL,
    key text NOT NULL,
    value jsonb NOT NULL
);
