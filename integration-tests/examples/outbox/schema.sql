-- The order service.
CREATE TABLE orders (id int PRIMARY KEY, item text NOT NULL);
CREATE TABLE outbox (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregatetype text NOT NULL,
    aggregateid text NOT NULL,
    type text NOT NULL,
    payload jsonb
);

-- The order and its event commit together, or not at all.
CREATE PROCEDURE place_order(id int, item text) LANGUAGE sql AS $$
    INSERT INTO orders VALUES (id, item);
    INSERT INTO outbox (aggregatetype, aggregateid, type, payload)
    VALUES ('order', id, 'OrderPlaced', jsonb_build_object('order', id, 'item', item));
$$;

-- The shipping service, which would have its own database.
CREATE TABLE shipping_inbox (event_id uuid PRIMARY KEY, key text, value jsonb);
