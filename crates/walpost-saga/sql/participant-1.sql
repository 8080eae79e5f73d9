-- What this participant has answered. A row must outlive every command for its step.
CREATE TABLE walpost.saga_steps (
    saga uuid,
    step text,
    -- The final answers to the step's command and to its compensation.
    answer jsonb,
    compensation_answer jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (saga, step)
);

-- Gives a command to handler(command jsonb) RETURNS jsonb, and puts the reply in the outbox. It keeps
-- a participant's two rules: a repeated command gets the stored reply, and a command that its
-- compensation overtook is refused.
CREATE FUNCTION walpost.saga_answer(command jsonb, handler text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    forward bool := command->>'action' = 'do';
    known walpost.saga_steps;
    reply jsonb;
    data jsonb;
BEGIN
    IF (command->'version' = '1' AND command->>'action' IN ('do', 'compensate')
        AND command->>'reply_to' ~ '^[A-Za-z0-9._-]{1,249}$' AND command->>'saga' <> '' AND command->>'step' <> ''
    ) IS NOT TRUE THEN
        RAISE 'the record is not a saga command of version 1' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    -- The row's lock keeps a command and its compensation apart.
    INSERT INTO walpost.saga_steps AS stored (saga, step) VALUES ((command->>'saga')::uuid, command->>'step')
    ON CONFLICT (saga, step) DO UPDATE SET answer = stored.answer RETURNING * INTO known;
    reply := CASE WHEN forward THEN known.answer ELSE known.compensation_answer END;

    IF reply IS NULL THEN
        IF forward AND known.compensation_answer IS NOT NULL THEN
            reply := '{"outcome": "refused", "reason": "its compensation came first"}';
        ELSIF NOT forward AND known.answer->>'outcome' IS DISTINCT FROM 'done' THEN
            reply := '{"outcome": "done"}';
        ELSE
            BEGIN
                EXECUTE format('SELECT %s($1)', handler) INTO data
                USING CASE WHEN forward THEN command ELSE command || jsonb_build_object('result', known.answer->'data') END;
                IF octet_length(data::text) > 16384 THEN
                    RAISE 'a step''s result may have 16 KiB' USING ERRCODE = 'program_limit_exceeded';
                END IF;
                reply := jsonb_build_object('outcome', 'done', 'data', data);
            EXCEPTION
                -- These are the whole transaction's, and the inbox tries it again.
                WHEN transaction_rollback THEN RAISE;
                WHEN raise_exception OR integrity_constraint_violation THEN
                    reply := jsonb_build_object('reason', left(SQLERRM, 500),
                        'outcome', CASE command->'refusable' WHEN 'true' THEN 'refused' ELSE 'failed' END);
                WHEN OTHERS THEN
                    reply := jsonb_build_object('outcome', 'failed', 'reason', left(SQLERRM, 500));
            END;
        END IF;
        UPDATE walpost.saga_steps AS stored
        SET answer = CASE WHEN forward THEN reply ELSE stored.answer END,
            compensation_answer = CASE WHEN forward THEN stored.compensation_answer ELSE reply END
        WHERE (stored.saga, stored.step) = (known.saga, known.step) AND reply->>'outcome' <> 'failed';
    END IF;

    INSERT INTO walpost.saga_outbox (topic, key, value) VALUES (command->>'reply_to', known.saga, reply || jsonb_build_object(
        'version', 1, 'saga', known.saga, 'step', known.step, 'action', command->'action', 'attempt', command->'attempt'));
END $$;
