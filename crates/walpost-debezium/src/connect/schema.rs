//! The type that Debezium gives a PostgreSQL column, and its schema as `JsonConverter` prints it.

use walpost_core::row::{Column, Declaration, types::*};

use super::{
    BinaryMode, DecimalMode, IntervalMode, Modes, TimeMode,
    converter::{Converter, Format},
    java, put,
    value::{Output, Type, Unit},
};

const OID: u32 = 26;
const XML: u32 = 142;
const FLOAT4: u32 = 700;
const FLOAT8: u32 = 701;
const MONEY: u32 = 790;
const DATE: u32 = 1082;
const TIME: u32 = 1083;
const INTERVAL: u32 = 1186;
const TIMETZ: u32 = 1266;
const BIT: u32 = 1560;
const VARBIT: u32 = 1562;
const NUMERIC: u32 = 1700;
/// "char", name, text, char(n) and varchar; then the network addresses and the ranges.
const TEXTS: [u32; 5] = [18, 19, TEXT, 1042, 1043];
const ADDRESSES_AND_RANGES: [u32; 10] = [650, 774, 829, 869, 3904, 3906, 3908, 3910, 3912, 3926];

#[derive(Clone, Debug)]
pub struct Schema {
    /// For errors.
    pub(super) column: String,
    pub(super) kind: Type,
    /// The members from `type` to `parameters`, without braces.
    members: Vec<u8>,
    /// As PostgreSQL would print it.
    default: Option<String>,
}

/// A schema's parts, of which `optional` has yet to be settled.
struct Parts {
    kind: Type,
    /// The members ahead of `optional`, and those behind it.
    before: String,
    after: String,
}

impl Schema {
    /// `None` for a type whose encoding walpost does not have.
    pub fn of(column: &Column, modes: Modes) -> Option<Self> {
        let unknown = Declaration::default();
        let declared = column.declared.as_deref().unwrap_or(&unknown);
        let mut parts = Parts::of(declared.element_oid.unwrap_or(column.type_oid), column, declared, modes)?;
        if declared.element_oid.is_some() {
            let items = parts.members(declared.labels.is_none());
            let before = format!(r#""type":"array","items":{{{items}}}"#);
            parts = Parts { kind: Type::Array(parts.kind.into()), before, after: String::new() };
        }
        Some(Self {
            column: column.name.clone(),
            members: parts.members(!column.not_null).into(),
            default: default_of(column, declared, &parts.kind),
            kind: parts.kind,
        })
    }

    /// Of text or bytes that come from no column.
    pub fn plain(type_oid: u32, not_null: bool) -> Self {
        Self::of(&Column { not_null, ..Column::new("", type_oid) }, Modes::default()).expect("a known type")
    }

    pub fn is_text(&self) -> bool {
        self.kind == Type::Text
    }

    pub(super) fn is_bytes(&self) -> bool {
        matches!(self.kind, Type::Bytes(BinaryMode::Bytes) | Type::Bits)
    }

    /// Writes all but the closing brace, since a struct's member adds its name.
    pub(super) fn open(&self, converter: Converter, out: &mut Vec<u8>) {
        out.push(b'{');
        out.extend_from_slice(&self.members);
        if let Some(default) = &self.default {
            let (without, converter) = (out.len(), Converter { format: Format::Json, ..converter });
            out.extend_from_slice(br#","default":"#);
            if self.kind.write(default.as_bytes(), &mut Output { converter, inside: false, out }).is_err() {
                out.truncate(without);
            }
        }
    }
}

impl Parts {
    fn of(type_oid: u32, column: &Column, declared: &Declaration, modes: Modes) -> Option<Self> {
        let text = |name| Self::new(Type::Text, "string").debezium(name);
        let modifier = column.type_modifier;
        let digits = usize::try_from(modifier).unwrap_or(6);
        Some(match type_oid {
            _ if TEXTS.contains(&type_oid) || ADDRESSES_AND_RANGES.contains(&type_oid) => {
                Self::new(Type::Text, "string")
            }
            UUID => text("data.Uuid"),
            JSON | JSONB => text("data.Json"),
            XML => text("data.Xml"),
            BOOL => Self::new(Type::Bool, "boolean"),
            BIT | VARBIT if modifier == 1 => Self::new(Type::Bool, "boolean"),
            BIT | VARBIT => {
                let length = if modifier < 0 { i32::MAX } else { modifier };
                Self::new(Type::Bits, "bytes")
                    .debezium("data.Bits")
                    .parameters(&[("length", length.to_string())])
            }
            INT2 => Self::new(Type::Integer, "int16"),
            INT4 => Self::new(Type::Integer, "int32"),
            INT8 | OID => Self::new(Type::Integer, "int64"),
            FLOAT4 => Self::new(Type::Real, "float"),
            FLOAT8 => Self::new(Type::Double, "double"),
            BYTEA if modes.binary == BinaryMode::Bytes => Self::new(Type::Bytes(modes.binary), "bytes"),
            BYTEA => Self::new(Type::Bytes(modes.binary), "string"),
            NUMERIC => {
                // The precision is in the upper half, and the scale in the lowest 11 bits, with a sign.
                let packed = (modifier >= 4).then_some(modifier - 4);
                let scale = packed.map(|packed| packed << 21 >> 21);
                Self::decimal(
                    Type::Numeric(modes.decimal, scale),
                    modes,
                    scale,
                    packed.map(|packed| packed >> 16),
                )
            }
            MONEY => {
                let scale = modes.money_digits.into();
                Self::decimal(Type::Money(modes.decimal, scale), modes, Some(scale), None)
            }
            DATE => match modes.time {
                TimeMode::Isostring => Self::new(Type::Date(Unit::Iso), "string").debezium("time.IsoDate"),
                TimeMode::Connect => Self::new(Type::Date(Unit::JavaDays), "int32").connect("Date"),
                _ => Self::new(Type::Date(Unit::Days), "int32").debezium("time.Date"),
            },
            TIME if modes.time == TimeMode::AdaptiveTimeMicroseconds => {
                Self::time(Type::Time, "Time", modes, 6)
            }
            TIME => Self::time(Type::Time, "Time", modes, digits),
            TIMESTAMP => Self::time(Type::Timestamp, "Timestamp", modes, digits),
            TIMESTAMPTZ => Self::new(Type::ZonedTimestamp(digits), "string").debezium("time.ZonedTimestamp"),
            TIMETZ => Self::new(Type::ZonedTime, "string").debezium("time.ZonedTime"),
            INTERVAL => match Type::Interval(modes.interval) {
                kind @ Type::Interval(IntervalMode::String) => {
                    Self::new(kind, "string").debezium("time.Interval")
                }
                kind => Self::new(kind, "int64").debezium("time.MicroDuration"),
            },
            _ => match (&declared.labels, declared.type_name.as_str()) {
                (Some(labels), _) => text("data.Enum").parameters(&[("allowed", labels.join(","))]),
                (_, "ltree") => text("data.Ltree"),
                // Without a name, it is a column that the catalog no longer has or did not have yet.
                (_, "citext" | "") => Self::new(Type::Text, "string"),
                _ => return None,
            },
        })
    }

    fn decimal(kind: Type, modes: Modes, scale: Option<i32>, precision: Option<i32>) -> Self {
        match (modes.decimal, scale) {
            (DecimalMode::String, _) => Self::new(kind, "string"),
            (DecimalMode::Double, _) => Self::new(kind, "double"),
            (DecimalMode::Precise, Some(scale)) => {
                let mut parameters = vec![("scale", scale.to_string())];
                parameters.extend(precision.map(|digits| ("connect.decimal.precision", digits.to_string())));
                Self::new(kind, "bytes").connect("Decimal").parameters(&parameters)
            }
            (DecimalMode::Precise, None) => {
                let mut parts = Self::new(kind, "struct").debezium("data.VariableScaleDecimal");
                parts.before += r#","fields":[{"type":"int32","optional":false,"field":"scale"},"#;
                parts.before += r#"{"type":"bytes","optional":false,"field":"value"}]"#;
                parts.after += r#","doc":"Variable scaled decimal""#;
                parts
            }
        }
    }

    /// `noun` is `Time` or `Timestamp`.
    fn time(kind: fn(Unit) -> Type, noun: &str, modes: Modes, digits: usize) -> Self {
        let narrow = if noun == "Time" { "int32" } else { "int64" };
        let (unit, base, lead) = match modes.time {
            TimeMode::Connect => return Self::new(kind(Unit::JavaMillis), narrow).connect(noun),
            TimeMode::Isostring => (Unit::Iso, "string", "Iso"),
            TimeMode::Nanoseconds => (Unit::Nanos, "int64", "Nano"),
            TimeMode::Adaptive | TimeMode::AdaptiveTimeMicroseconds if digits <= 3 => {
                (Unit::Millis, narrow, "")
            }
            _ => (Unit::Micros, "int64", "Micro"),
        };
        Self::new(kind(unit), base).debezium(&format!("time.{lead}{noun}"))
    }

    fn new(kind: Type, base: &str) -> Self {
        Self { kind, before: format!(r#""type":"{base}""#), after: String::new() }
    }

    fn debezium(self, name: &str) -> Self {
        Self { after: format!(r#","name":"io.debezium.{name}","version":1"#), ..self }
    }

    fn connect(self, name: &str) -> Self {
        Self { after: format!(r#","name":"org.apache.kafka.connect.data.{name}","version":1"#), ..self }
    }

    fn parameters(mut self, parameters: &[(&str, String)]) -> Self {
        let mut text = Vec::new();
        for (name, value) in parameters {
            put!(&mut text, r#","{name}":"#);
            java::json_string(value.as_bytes(), &mut text);
        }
        self.after += &format!(r#","parameters":{{{}}}"#, String::from_utf8_lossy(&text[1..]));
        self
    }

    fn members(&self, optional: bool) -> String {
        format!(r#"{},"optional":{optional}{}"#, self.before, self.after)
    }
}

/// Debezium takes a default's first literal, and a dummy for the call of a function.
fn default_of(column: &Column, declared: &Declaration, kind: &Type) -> Option<String> {
    let sql = declared.default.as_deref().filter(|sql| !sql.starts_with("NULL::"))?;
    // It looks the parser up by the type's name, and so has none for a domain.
    let dummy = match (kind, column.type_oid) {
        _ if declared.type_oid != column.type_oid => return None,
        (Type::Text, UUID) => Some("00000000-0000-0000-0000-000000000000"),
        (Type::Text, JSON | JSONB) => Some("{}"),
        (Type::Text, oid) if oid == XML || TEXTS.contains(&oid) => Some(""),
        (Type::Text, _) if declared.labels.is_some() => None,
        (Type::Numeric(DecimalMode::Precise, None), _) => return None,
        (Type::Bool | Type::Bits | Type::Integer, _) => Some("0"),
        (Type::Real | Type::Double | Type::Numeric(..), _) => Some("0.0"),
        (Type::Date(_) | Type::Timestamp(_) | Type::ZonedTimestamp(_), _) => Some("1970-01-01"),
        (Type::Time(_), _) => Some("00:00"),
        (Type::Interval(_), _) => Some("PT0S"),
        _ => return None,
    };
    let after_name = sql.strip_prefix('(').unwrap_or(sql);
    let name_end = after_name.find(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '_' | '.'));
    let is_call = name_end.is_some_and(|end| end > 0 && after_name[end..].starts_with('('));
    let is_now = ["CURRENT_TIME", "CURRENT_DATE", "LOCALTIME"].iter().any(|now| sql.starts_with(now));
    let text = match sql.split_once('\'') {
        _ if is_call || is_now => dummy?.to_owned(),
        Some((_, rest)) => rest.replace("''", "\0").split('\'').next()?.replace('\0', "'"),
        None => sql.to_owned(),
    };
    let Type::Numeric(_, Some(scale @ 1..)) = *kind else { return Some(text) };
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    Some(format!("{whole}.{fraction:0<0$}", scale as usize))
}
