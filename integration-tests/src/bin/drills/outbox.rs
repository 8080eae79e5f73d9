//! What the drill knows of one outbox: its table, its section of the config, and how far walpost has
//! been seen to get with it.

use crate::{
    history::{Backfill, Cleanup, Filter, Id, Mapping},
    journal::{Owed, Time},
};

pub struct Outbox {
    pub id: Id,
    /// The application writes to it.
    pub exists: bool,
    /// With its schema.
    pub table: String,
    pub has_extra_column: bool,

    pub configured: bool,
    /// The config's name for the table, which a rename may have left behind.
    pub configured_table: String,
    pub backfill: Option<Backfill>,
    pub filter: Filter,
    pub mapping: Mapping,
    pub cleanup: Cleanup,

    pub progress: Progress,
    /// The least that any run's backfill choice selected. With no choice, no row may be left behind.
    pub least_backfill: Backfill,
    /// Its events have reached the slot at some time.
    pub was_published: bool,
    /// A relay may have read its events while it was not in the config.
    pub passed_over: bool,
    /// It was out of the config when the checkpoint was lost, so walpost cannot know it again.
    pub forgotten: bool,
    /// A drain or a clean stop has dealt with all that was committed by then.
    pub delivered_until: Time,
    pub unseen: Unseen,
    pub owed: Owed,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Progress {
    New,
    /// It was in the config of a run, which may or may not have stored it.
    Tried,
    /// The checkpoint has it for certain.
    Known,
    Backfilled,
}

/// Changes that walpost may not have looked at yet. Some pairs of them leave no trace, or look like
/// another outbox, so the second is skipped.
#[derive(Default)]
pub struct Unseen {
    pub renamed: bool,
    pub replaced: bool,
    pub columns: bool,
    pub unlogged: bool,
}

impl Outbox {
    pub fn new(id: Id) -> Self {
        let table = format!("public.{}", id.stem());
        Self {
            id,
            exists: false,
            configured_table: table.clone(),
            table,
            has_extra_column: false,
            configured: false,
            backfill: None,
            filter: None,
            mapping: Mapping::Plain,
            cleanup: Cleanup::Keep,
            progress: Progress::New,
            least_backfill: Backfill::All,
            was_published: false,
            passed_over: false,
            forgotten: false,
            delivered_until: 0,
            unseen: Unseen::default(),
            owed: Owed { until: Some(0), ..Owed::default() },
        }
    }

    pub fn is_table(&self) -> bool {
        self.id != Id::Notes
    }

    /// Its `[[outbox]]`. A record without the header `position` was not streamed.
    pub fn section(&self, dead_letters: bool) -> String {
        let more_headers = match self.mapping {
            Mapping::Plain => "",
            Mapping::MoreHeaders => r#", kind = "{kind}""#,
            Mapping::NewColumnWithDefault => r#", extra = "{extra ?? 'none'}""#,
            Mapping::NewColumn => r#", extra = "{extra}""#,
        };
        let mut lines = vec![
            "[[outbox]]".to_owned(),
            r#"topic = "{route}""#.into(),
            r#"key = "{key}""#.into(),
            format!(r#"headers = {{ id = "{{uid}}", position = "{{$position}}"{more_headers} }}"#),
        ];
        lines.extend(self.filter.map(|kind| format!(r#"filter = "kind <> '{kind}'""#)));
        if dead_letters {
            lines.push(r#"on_bad_event = "dead-letter""#.into());
        }
        if self.is_table() {
            let cleanup = match self.cleanup {
                Cleanup::Keep => r#""keep""#,
                Cleanup::Delete => r#""delete""#,
                Cleanup::Mark => r#"{ mark = "sent" }"#,
                Cleanup::DeleteAfter => r#"{ delete_after = "1s" }"#,
            };
            lines.push(format!(r#"table = "{}""#, self.configured_table));
            lines.push(format!("after_delivery = {cleanup}"));
            lines.push(r#"pending = "pending AND public.pause()""#.into());
            lines.extend(self.backfill.map(|choice| format!(r#"backfill = "{}""#, choice.word())));
        } else {
            lines.push(r#"message_prefix = "notes""#.into());
        }
        lines.join("\n") + "\n"
    }
}
