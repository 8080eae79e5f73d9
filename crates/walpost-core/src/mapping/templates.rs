//! The mapping that an `[[outbox]]` section describes.

use super::{
    CloudEvents, Encoder, HeaderTemplates, HeadersFrom, Layout, Mapping, Template, Unrepeatable,
    cloudevents::CloudEventsEncoder, headers::HeaderEncoder, template::BoundTemplate, text,
};
use crate::{BadEvent, Field, Record, Result, row::Row};

#[derive(Debug)]
pub struct Templates {
    pub topic: Template,
    pub key: Template,
    pub value: Template,
    pub headers: HeaderTemplates,
    pub headers_from: Option<HeadersFrom>,
    pub partition: Template,
    pub partition_key: Template,
    pub timestamp: Template,
    pub cloudevents: Option<CloudEvents>,
}

impl Mapping for Templates {
    fn bind(&self, layout: Layout) -> Result<Box<dyn Encoder>> {
        let (topic, key) = (self.topic.bind(layout, "topic")?, self.key.bind(layout, "key")?);
        let value = self.value.bind(layout, "value")?;
        Ok(Box::new(TemplateEncoder {
            headers: HeaderEncoder::new(&self.headers, self.headers_from.as_ref(), layout)?,
            partition: self.partition.bind(layout, "partition")?,
            partition_key: self.partition_key.bind(layout, "partition_key")?,
            timestamp: self.timestamp.bind(layout, "timestamp")?,
            cloudevents: self
                .cloudevents
                .as_ref()
                .map(|events| events.bind(layout, value.kind()))
                .transpose()?,
            topic,
            key,
            value,
            scratch: Field::default(),
        }))
    }

    fn unrepeatable(&self) -> Unrepeatable {
        let headers = self.headers.0.iter().filter(|(_, template)| template.uses_commit());
        let mut unrepeatable = Unrepeatable {
            topic: self.topic.uses_commit(),
            key: self.key.uses_commit(),
            value: self.value.uses_commit(),
            headers: headers.map(|(name, _)| name.clone()).collect(),
        };
        self.cloudevents.iter().for_each(|events| events.note_unrepeatable(&mut unrepeatable));
        unrepeatable
    }
}

struct TemplateEncoder {
    topic: BoundTemplate,
    key: BoundTemplate,
    value: BoundTemplate,
    headers: HeaderEncoder,
    partition: BoundTemplate,
    partition_key: BoundTemplate,
    timestamp: BoundTemplate,
    cloudevents: Option<CloudEventsEncoder>,
    scratch: Field,
}

impl Encoder for TemplateEncoder {
    fn encode(&mut self, row: &Row, record: &mut Record) -> Result<(), BadEvent> {
        let scratch = &mut self.scratch;
        if record.topic.is_empty() {
            record.topic.push_str(&String::from_utf8_lossy(self.topic.required(row, scratch)?));
        }
        self.key.render(row, &mut record.key)?;
        self.value.render(row, &mut record.value)?;
        self.headers.encode(row, &mut record.headers)?;
        self.partition_key.render(row, &mut record.partition_key)?;
        let number = |text: &[u8]| str::from_utf8(text).ok()?.parse().ok().filter(|number| *number >= 0);
        record.partition = self.partition.parsed(row, scratch, "a partition's number", number)?;
        let milliseconds =
            |text: &[u8]| text::time(text).map(|time| time.as_millisecond()).filter(|ms| *ms > 0);
        record.timestamp = self.timestamp.parsed(row, scratch, "a time after 1970", milliseconds)?;
        self.cloudevents.as_mut().map_or(Ok(()), |events| events.encode(row, record))
    }
}
