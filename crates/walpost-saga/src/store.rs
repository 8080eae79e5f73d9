//! The saga log in PostgreSQL. Sagas are locked, moved in memory, and saved with their commands in
//! the same transaction, so any number of coordinators can work at once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use walpost_core::{Error, Result, row::types::UUID};
use walpost_inbox::{Array, Schema};
use walpost_postgres::{Connection, literal};

use crate::{
    Definition, SagaId,
    config::Step,
    machine::{Action, Event, Outcome, State},
    message::Reply,
};

pub const SCHEMA: Schema =
    Schema { part: "saga coordinator", migrations: &[include_str!("../sql/coordinator-1.sql")] };

/// The table of open sagas can grow a thousandfold between two runs of ANALYZE, so its statistics
/// must not choose the plans.
pub const PLAN_BY_INDEX: &str = "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off";

const SAVE: &str = "
    WITH move AS (
        SELECT * FROM jsonb_to_recordset($1::text::jsonb) AS move (
            id uuid, ended bool, status text, step text, state jsonb, wait float8, results jsonb, log jsonb, command jsonb)
    ), moved AS (
        UPDATE walpost.saga_open AS saga
        SET status = move.status, step = move.step, state = move.state, due = now() + make_interval(secs => move.wait),
            results = saga.results || move.results, log = saga.log || move.log, moved_at = now()
        FROM move WHERE saga.id = move.id AND NOT move.ended
        RETURNING saga.id, saga.name, saga.step, saga.input, saga.results, move.command
    ), sent AS (
        INSERT INTO walpost.saga_outbox (topic, key, value)
        SELECT command->>'topic', id || '/' || step, command - 'topic' || jsonb_build_object(
            'version', 1, 'saga', id, 'name', name, 'step', step, 'input', input, 'results', results, 'reply_to', $2::text)
        FROM moved WHERE command IS NOT NULL
    ), ended AS (
        DELETE FROM walpost.saga_open AS saga USING move WHERE saga.id = move.id AND move.ended
        RETURNING saga.id, name, definition, move.status, NULL, input, saga.results || move.results, saga.log || move.log,
            started_at, now()
    )
    INSERT INTO walpost.saga_ended TABLE ended";

/// Makes each definition the one that new sagas of its name get.
pub async fn declare(connection: &mut Connection, definitions: &[Definition]) -> Result<()> {
    for Definition { name, steps } in definitions {
        let (name, steps) =
            (literal(name), literal(&serde_json::to_string(steps).expect("steps have only string keys")));
        let sql = format!(
            "INSERT INTO walpost.saga_definitions (name, steps) SELECT {name}, {steps} WHERE {steps} IS DISTINCT FROM (
                SELECT steps FROM walpost.saga_definitions WHERE name = {name} ORDER BY id DESC LIMIT 1)"
        );
        connection.query(&sql).await?;
    }
    Ok(())
}

/// Which sagas to lock.
pub enum SagaFilter {
    Ids(Vec<SagaId>),
    /// At most this many whose wait is over, and that no other coordinator has.
    Due(usize),
}

pub struct Store {
    reply_to: String,
    definitions: HashMap<i32, Arc<[Step]>>,
}

/// A locked saga, and what has happened to it since it was locked.
pub struct Saga {
    pub id: SagaId,
    pub name: String,
    pub state: State,
    steps: Arc<[Step]>,
    now: Timestamp,
    send: bool,
    wait: Option<Duration>,
    results: BTreeMap<String, Box<RawValue>>,
    log: Vec<LogEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct LogEntry {
    pub at: Timestamp,
    pub step: String,
    pub action: Action,
    pub attempt: u32,
    pub event: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Serialize)]
struct Change<'a> {
    id: SagaId,
    ended: bool,
    status: &'a str,
    step: &'a str,
    state: State,
    wait: Option<f64>,
    results: &'a BTreeMap<String, Box<RawValue>>,
    log: &'a [LogEntry],
    command: Option<Command<'a>>,
}

#[derive(Serialize)]
struct Command<'a> {
    topic: &'a str,
    action: Action,
    attempt: u32,
    refusable: bool,
}

impl Store {
    pub fn new(reply_to: &str) -> Self {
        Self { reply_to: reply_to.into(), definitions: HashMap::new() }
    }

    pub fn forget_definitions(&mut self) {
        self.definitions.clear();
    }

    /// The locks last until the caller's transaction ends. Sagas that are not open are left out.
    pub async fn lock(&mut self, connection: &mut Connection, filter: SagaFilter) -> Result<Vec<Saga>> {
        let select = |which: &str| {
            format!(
                "SELECT coalesce(json_agg(json_build_array(id, name, definition, state, now())), '[]')
                FROM (SELECT id, name, definition, state FROM walpost.saga_open WHERE {which}) AS picked"
            )
        };
        match filter {
            SagaFilter::Due(most) => {
                connection
                    .send_query(&select(&format!(
                        "due <= now() ORDER BY due LIMIT {most} FOR UPDATE SKIP LOCKED"
                    )))
                    .await
            }
            SagaFilter::Ids(ids) => {
                let ids = Array::of(UUID, ids.into_iter().map(|id| Some(id.bytes())));
                connection
                    .start_binary(&select("id = ANY ($1) ORDER BY id FOR UPDATE"), &[ids.parameter()])
                    .await
            }
        }?;
        let mut sagas = Vec::new();
        for (id, name, definition, state, now) in
            connection.last_json::<Vec<(_, _, _, Option<State>, _)>>().await?
        {
            let (steps, state) = (self.steps(connection, definition).await?, state.unwrap_or_default());
            sagas.push(Saga {
                id,
                name,
                state,
                steps,
                now,
                send: false,
                wait: None,
                results: BTreeMap::new(),
                log: Vec::new(),
            });
        }
        Ok(sagas)
    }

    /// Writes the sagas that have moved.
    pub async fn save(&self, connection: &mut Connection, sagas: &[Saga]) -> Result<()> {
        let changes: Vec<_> = sagas.iter().filter(|saga| saga.has_moved()).map(Saga::change).collect();
        if changes.is_empty() {
            return Ok(());
        }
        let changes = serde_json::to_vec(&changes).expect("changes have only string keys");
        connection.start(SAVE, &[Some(&changes), Some(self.reply_to.as_bytes())]).await?;
        connection.last_row().await.map(drop)
    }

    async fn steps(&mut self, connection: &mut Connection, definition: i32) -> Result<Arc<[Step]>> {
        if let Some(steps) = self.definitions.get(&definition) {
            return Ok(steps.clone());
        }
        let stored: Option<Arc<[Step]>> = connection
            .json(&format!("SELECT steps FROM walpost.saga_definitions WHERE id = {definition}"))
            .await?;
        let steps = stored.ok_or_else(|| {
            Error::halt(format!("definition {definition} was deleted, and a saga in flight needs it"))
                .help("restore its row in walpost.saga_definitions")
        })?;
        self.definitions.insert(definition, steps.clone());
        Ok(steps)
    }
}

impl Saga {
    /// Passes an event to the machine, and logs what comes of it.
    pub fn handle(&mut self, event: Event, reason: Option<String>) -> Result<(), &'static str> {
        let mut before = self.state;
        let next = self.state.handle(&self.steps, event)?;
        if let Event::Reply { attempt, .. } = event {
            before.attempt = attempt;
        }
        let effect = if next.send { Some("sent") } else { self.state.is_stuck().then_some("stuck") };
        let entries = [(before, next.cause, reason), (self.state, effect, None)];
        self.log.extend(entries.into_iter().filter_map(
            |(State { step, action, attempt, .. }, event, reason)| {
                Some(LogEntry {
                    event: event?.into(),
                    at: self.now,
                    step: self.steps[step].name.clone(),
                    action,
                    attempt,
                    reason,
                })
            },
        ));
        self.send = next.send;
        self.wait = next.wait;
        Ok(())
    }

    pub fn handle_reply(&mut self, reply: Reply) -> Result<(), &'static str> {
        let Reply { step: name, action, attempt, outcome, data, reason, .. } = reply;
        let step = self.steps.iter().position(|step| step.name == name).ok_or("it has no such step")?;
        self.handle(Event::Reply { step, action, attempt, outcome }, reason)?;
        if (action, outcome) == (Action::Do, Outcome::Done) {
            self.results.extend(data.map(|data| (name, data.to_owned())));
        }
        Ok(())
    }

    pub fn has_moved(&self) -> bool {
        !self.log.is_empty()
    }

    pub fn step(&self) -> &Step {
        &self.steps[self.state.step]
    }

    fn change(&self) -> Change<'_> {
        let (state @ State { action, attempt, .. }, step) = (self.state, self.step());
        let topic =
            step.compensation.as_ref().filter(|_| action == Action::Compensate).unwrap_or(&step.topic);
        Change {
            id: self.id,
            ended: state.has_ended(),
            status: state.status(),
            step: &step.name,
            state,
            wait: self.wait.map(|wait| wait.as_secs_f64()),
            results: &self.results,
            log: &self.log,
            command: self.send.then(|| Command {
                topic,
                action,
                attempt,
                refusable: state.is_refusable(&self.steps),
            }),
        }
    }
}
