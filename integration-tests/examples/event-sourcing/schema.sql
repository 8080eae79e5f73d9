-- The events are the state, and their table is the outbox. The unique version refuses the second of
-- two writers that both began from the same state.
CREATE TABLE account_events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account text NOT NULL,
    version int NOT NULL,
    type text NOT NULL,
    payload jsonb NOT NULL,
    published_at timestamptz,
    UNIQUE (account, version)
);

-- Two read models. The second is thought of later.
CREATE TABLE balances (account text PRIMARY KEY, total int NOT NULL);
CREATE TABLE statement (key text, value jsonb, "offset" bigint);

CREATE FUNCTION project_balance(topic text, key bytea, value bytea, headers jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO balances VALUES (convert_from(key, 'UTF8'), (convert_from(value, 'UTF8')::jsonb->>'amount')::int)
    ON CONFLICT (account) DO UPDATE SET total = balances.total + excluded.total;
$$;
