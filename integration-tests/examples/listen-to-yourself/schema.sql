-- The service reads this table, and never writes it.
CREATE TABLE profiles (id text PRIMARY KEY, profile jsonb NOT NULL);

CREATE FUNCTION follow_profile(topic text, key bytea, value bytea, headers jsonb) RETURNS void LANGUAGE sql AS $$
    DELETE FROM profiles WHERE id = convert_from(key, 'UTF8') AND value IS NULL;
    INSERT INTO profiles SELECT convert_from(key, 'UTF8'), convert_from(value, 'UTF8')::jsonb WHERE value IS NOT NULL
    ON CONFLICT (id) DO UPDATE SET profile = excluded.profile;
$$;
