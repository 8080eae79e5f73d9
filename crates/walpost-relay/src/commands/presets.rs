//! Knows the usual outbox tables, and guesses at the others.

use walpost_core::{
    quote_identifier,
    row::{Column, types},
};

/// Plain config files. The first comment names the table's origin, and `# columns:` what identifies it.
const PRESETS: [&str; 10] = [
    include_str!("../../presets/debezium.toml"),
    include_str!("../../presets/eventferry.toml"),
    include_str!("../../presets/pg-transactional-outbox.toml"),
    include_str!("../../presets/debezium-snake-case.toml"),
    include_str!("../../presets/goharvest.toml"),
    include_str!("../../presets/tomorrow-one.toml"),
    include_str!("../../presets/inviqa.toml"),
    include_str!("../../presets/eventuate.toml"),
    include_str!("../../presets/watermill.toml"),
    include_str!("../../presets/cap.toml"),
];

/// An `[[outbox]]` section, without its header and its `table`.
pub struct Section {
    pub origin: Option<&'static str>,
    pub settings: String,
}

pub fn recognise(columns: &[impl AsRef<str>]) -> Option<Section> {
    PRESETS.iter().find_map(|preset| {
        let needed = preset.lines().find_map(|line| line.strip_prefix("# columns: "))?;
        let has = |name| columns.iter().any(|column| column.as_ref() == name);
        needed.split(", ").all(|either| either.split(" or ").any(has)).then_some(())?;
        let settings = preset.lines().skip_while(|line| !line.starts_with("table = ")).skip(1);
        Some(Section {
            origin: preset.lines().next()?.strip_prefix("# "),
            settings: settings.flat_map(|line| [line, "\n"]).collect(),
        })
    })
}

pub fn usual() -> Section {
    recognise(&["id", "aggregatetype", "aggregateid", "type", "payload"]).expect("it is the first preset")
}

/// Proposes a mapping from the names and types of the columns.
pub fn guess(table: &str, columns: &[Column]) -> Section {
    let bare = |column: &Column| column.name.to_lowercase().replace(['_', '-', ' '], "");
    let find =
        |names: &str| names.split(' ').find_map(|name| columns.iter().find(|column| bare(column) == name));
    let name = |column: &Column| match column.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        true => column.name.clone(),
        false => quote_identifier(&column.name),
    };
    let template = |column: &Column| toml_string(&format!("{{{}}}", name(column)));
    let mut lines = Vec::new();

    let routed = find("aggregatetype entitytype streamtype category")
        .map(|column| toml_string(&format!("outbox.event.{{{}}}", name(column))));
    let constant = toml_string(&table.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"));
    lines.push(
        match find("topic kafkatopic topicname destination channel subject").map(template).or(routed) {
            Some(topic) => format!("topic = {topic}"),
            None => format!("topic = {constant}  # no column names a topic"),
        },
    );
    lines.push(
        match find("key messagekey kafkakey eventkey aggregateid partitionkey entityid streamid")
            .map(template)
        {
            Some(key) => format!("key = {key}"),
            None => r#"key = ""  # no column looks like a key, and without one events have no order"#.into(),
        },
    );
    let headers = find("headers kafkaheaders messageheaders metadata")
        .filter(|column| matches!(column.type_oid, types::JSON | types::JSONB));
    let document = columns.iter().find(|column| {
        Some(*column) != headers && matches!(column.type_oid, types::JSON | types::JSONB | types::BYTEA)
    });
    lines.push(
        match find("payload value body data content message eventdata serializedevent event")
            .or(document)
            .map(template)
        {
            Some(value) => format!("value = {value}"),
            None => r#"value = "{payload}"  # no column looks like a payload: name yours"#.into(),
        },
    );
    let named = [("id", "eventid messageid id uuid"), ("type", "type eventtype messagetype")];
    let named: Vec<_> = named
        .iter()
        .filter_map(|(header, names)| Some(format!("{header} = {}", template(find(names)?))))
        .collect();
    lines.push(format!("headers = {{ {} }}", named.join(", ")).replace("{  }", "{}"));
    lines.extend(headers.map(|column| format!("headers_from = {}", toml_string(&name(column)))));

    let sequence =
        find("id sequencenumber sequence seq position globalposition").filter(|column| column.is_integer());
    let created = find(
        "createdat created createtime creationtime occurredat occurredon timestamp publicationdate senttime",
    );
    lines.extend(sequence.or(created).map(|column| format!("order_by = {}", toml_string(&column.name))));

    let done = find(
        "publishedat processedat sentat dispatchedat deliveredat completiondate published processed sent dispatched",
    );
    match done.filter(|column| column.is_time() || column.type_oid == types::BOOL) {
        Some(column) => {
            let test = if column.is_time() { "IS NULL" } else { "IS NOT TRUE" };
            lines.push(
                "# A poller seems to mark the rows that it has sent. Send the others, and go on marking."
                    .into(),
            );
            lines.push(r#"backfill = "pending""#.into());
            lines.push(format!(
                "pending = {}",
                toml_string(&format!("{} {test}", quote_identifier(&column.name)))
            ));
            lines.push(format!("after_delivery = {{ mark = {} }}", toml_string(&column.name)));
        }
        None => lines
            .push(r#"# backfill = "all"  # or "none": what to do with the rows that are there now"#.into()),
    }
    Section { origin: None, settings: lines.join("\n") + "\n" }
}

pub fn toml_string(text: &str) -> String {
    toml::Value::from(text).to_string()
}
