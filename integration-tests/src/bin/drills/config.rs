//! The services' configs, and the actions that change them.

use std::{fs, process::Command};

use integration_tests::{binary, scratch};

use crate::{
    drill::Drill,
    history::{Backfill, Id, Mapping, Setup},
    journal::{CauseKind, Verdict, now},
    outbox::Progress,
    servers::{OWNER, RELAY},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    Main,
    /// Another service in the same database. It only ever drains.
    Second,
}

#[derive(Clone)]
pub struct Service {
    pub name: Option<String>,
    pub slot: String,
    pub publication: Option<String>,
    pub at_least_once: bool,
    /// What the operator answered when asked. It is passed until a drain is done or an outbox is added.
    pub backfill_flag: Option<Backfill>,
}

impl Service {
    pub fn main(database: &str, setup: Setup) -> Self {
        Self {
            name: setup.named.then(|| format!("{database}_main")),
            slot: format!("{database}_main"),
            publication: None,
            at_least_once: setup.at_least_once,
            backfill_flag: None,
        }
    }
}

impl Drill {
    pub fn service(&mut self, who: Who) -> &mut Service {
        match who {
            Who::Main => &mut self.main,
            Who::Second => self.second.as_mut().unwrap(),
        }
    }

    pub fn configured(&self, who: Who) -> Vec<Id> {
        let ids: &[Id] = if who == Who::Main { &Id::MAIN } else { &[Id::Other] };
        ids.iter().copied().filter(|id| self.outboxes[id].configured).collect()
    }

    /// A command with the service's config as it is now.
    pub fn command(&mut self, who: Who, arguments: &[&str]) -> Command {
        let service = self.service(who).clone();
        let role = if self.setup.least_rights { RELAY } else { OWNER };
        let url = self.postgres.url(&self.name).replace("//postgres:", &format!("//{role}:"));
        let delivery = if service.at_least_once { "at-least-once" } else { "exactly-once" };
        let mut lines = Vec::new();
        lines.extend(service.name.map(|name| format!("name = {name:?}")));
        lines.push(format!("[postgres]\nurl = {url:?}\nslot = {:?}", service.slot));
        lines.extend(service.publication.map(|name| format!("publication = {name:?}")));
        lines.push(format!("[kafka]\nbrokers = {:?}\ndelivery = {delivery:?}", self.kafka.brokers));
        for id in self.configured(who) {
            lines.push(self.outboxes[&id].section(self.setup.dead_letters));
        }
        let path = scratch("config");
        fs::write(&path, lines.join("\n")).unwrap();
        self.note(&format!("$ walpost {}  ({who:?}, {})", arguments.join(" "), path.display()));
        let mut command = binary();
        command.args(arguments).env("WALPOST_CONFIG", path);
        command
    }

    /// Makes the change while the relay is down, and starts it again if it ran.
    pub fn reconfigure(&mut self, change: impl FnOnce(&mut Self)) -> Verdict<bool> {
        let was_running = self.stop()?;
        change(self);
        if was_running {
            self.start()?;
        }
        Ok(true)
    }

    pub fn add_outbox(&mut self, id: Id, backfill: Option<Backfill>) -> Verdict<bool> {
        let harmless = self.setup.harmless;
        let outbox = self.outbox(id);
        let may_halt = outbox.passed_over || outbox.progress > Progress::New;
        if outbox.configured || outbox.forgotten || harmless && may_halt {
            return Ok(false);
        }
        self.reconfigure(|drill| {
            drill.create(id);
            drill.writer.write_to_all();
            drill.main.backfill_flag = None;
            let outbox = drill.outbox(id);
            outbox.configured = true;
            outbox.configured_table = outbox.table.clone();
            outbox.owed.until = None;
            if outbox.progress == Progress::New {
                outbox.backfill = backfill;
            }
            if may_halt {
                drill.cause(CauseKind::Config, &[id]);
            }
        })
    }

    pub fn remove_outbox(&mut self, id: Id) -> Verdict<bool> {
        let configured = self.configured(Who::Main);
        let leaves_a_table = configured.iter().any(|other| *other != id && *other != Id::Notes);
        if !self.established || !configured.contains(&id) || !leaves_a_table {
            return Ok(false);
        }
        self.reconfigure(|drill| {
            let checkpoint_lost = drill.has_cause(CauseKind::CheckpointLost);
            let outbox = drill.outbox(id);
            outbox.configured = false;
            outbox.owed.until = Some(if outbox.progress >= Progress::Known { now() } else { 0 });
            if outbox.progress > Progress::New {
                drill.cause(CauseKind::Config, &[id]);
            }
            if checkpoint_lost {
                drill.forget_removed_outboxes();
            }
        })
    }

    /// With the checkpoint goes all that walpost knew of the outboxes that are not in the config.
    pub fn forget_removed_outboxes(&mut self) {
        for outbox in self.outboxes.values_mut() {
            if !outbox.configured && outbox.progress > Progress::New && !outbox.forgotten {
                outbox.forgotten = true;
                outbox.owed.until = Some(outbox.delivered_until);
            }
        }
    }

    pub fn set_mapping(&mut self, id: Id, mapping: Mapping) -> Verdict<bool> {
        let needs_column = matches!(mapping, Mapping::NewColumn | Mapping::NewColumnWithDefault);
        if needs_column && !self.outbox(id).has_extra_column {
            if !self.change_columns(id, "ALTER TABLE $TABLE ADD COLUMN extra text DEFAULT 'some'") {
                return Ok(false);
            }
            self.outbox(id).has_extra_column = true;
        }
        // Without a default, an event from before the column halts the relay.
        let with_default = self.setup.harmless && needs_column;
        let mapping = if with_default { Mapping::NewColumnWithDefault } else { mapping };
        self.reconfigure(|drill| drill.outbox(id).mapping = mapping)
    }

    pub fn change_slot(&mut self) -> Verdict<bool> {
        let number = self.number();
        let slot = format!("{}_main{number}", self.name);
        self.move_service(|service| service.slot = slot)
    }

    pub fn change_name(&mut self) -> Verdict<bool> {
        let number = self.number();
        let name = format!("{}_main{number}", self.name);
        self.move_service(|service| service.name = Some(name))
    }

    pub fn move_back(&mut self) -> Verdict<bool> {
        let Some(Service { name, slot, .. }) = self.former.clone() else { return Ok(false) };
        self.move_service(|service| {
            service.name = name;
            service.slot = slot;
        })
    }

    fn move_service(&mut self, change: impl FnOnce(&mut Service)) -> Verdict<bool> {
        // A publication that is dropped takes with it the mark by which the relay is known.
        if !self.established || self.moved || self.has_cause(CauseKind::PublicationDropped) {
            return Ok(false);
        }
        self.reconfigure(|drill| {
            drill.former = Some(drill.main.clone());
            change(&mut drill.main);
            drill.moved = true;
        })
    }

    pub fn drain_second_service(&mut self, on_same_slot: bool) -> Verdict<bool> {
        if self.second.is_none() {
            let name = format!("{}_second", self.name);
            let mut service = Service { name: Some(name.clone()), backfill_flag: None, ..self.main.clone() };
            // Only a slot that is there and marked can be defended.
            if !(on_same_slot && self.established && self.causes.is_empty() && !self.moved) {
                service.slot = name;
                service.publication = None;
            }
            self.second = Some(service);
            self.add_outbox_of_second_service();
        }
        self.drain(Who::Second, None)
    }

    fn add_outbox_of_second_service(&mut self) {
        self.create(Id::Other);
        self.writer.write_to_all();
        let outbox = self.outbox(Id::Other);
        outbox.configured = true;
        outbox.backfill = Some(Backfill::All);
        outbox.owed.until = None;
    }
}
