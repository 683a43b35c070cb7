//! The kinds of value that settings take, and the checks on each.

use bytesize::ByteSize;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Bool,
    /// A switch for something that is not there, for the given reason.
    Off(&'static str),
    Number(Number),
    Ratio,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// `PARTITION:BROKER` pairs, or `*`.
    Replicas,
    /// Text that passes a test, with the words for what does.
    Text(fn(&str) -> bool, &'static str),
    /// A list of anything.
    List,
    Path,
    /// An address to bind.
    Listen,
    /// An address for others to connect to, or nothing.
    Advertise,
    Peers,
}

#[derive(Clone, Copy)]
pub(crate) struct Number {
    pub min: i64,
    pub max: i64,
    pub unit: Unit,
    /// The number that stands for "no limit". If it is negative, so do all below it.
    pub unlimited: Option<i64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Count,
    Millis,
    Minutes,
    Bytes,
}

/// A setting's type, with the number that DescribeConfigs gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum ConfigType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

/// The largest values of Kafka's `int` and `long` settings.
pub(crate) const INT: i64 = i32::MAX as i64;
pub(crate) const LONG: i64 = i64::MAX;

pub(crate) const fn count(min: i64, max: i64) -> Kind {
    Kind::Number(Number { min, max, unit: Unit::Count, unlimited: None })
}

pub(crate) const fn millis(min: i64, max: i64) -> Kind {
    Kind::Number(Number { min, max, unit: Unit::Millis, unlimited: None })
}

pub(crate) const fn minutes(min: i64, max: i64) -> Kind {
    Kind::Number(Number { min, max, unit: Unit::Minutes, unlimited: None })
}

pub(crate) const fn bytes(min: i64, max: i64) -> Kind {
    Kind::Number(Number { min, max, unit: Unit::Bytes, unlimited: None })
}

impl Kind {
    pub const fn unlimited_at(self, value: i64) -> Self {
        let Self::Number(number) = self else { panic!("only a number can be unlimited") };
        Self::Number(Number { unlimited: Some(value), ..number })
    }

    /// Checks `text` as Kafka would, and returns its plainest spelling. The error follows the setting's name.
    pub fn check(&self, text: &str) -> Result<String, String> {
        let text = text.trim();
        let keep_if = |valid: bool| valid.then(|| text.to_owned());
        let checked = match *self {
            Self::Bool => text.to_ascii_lowercase().parse::<bool>().ok().map(|value| value.to_string()),
            Self::Off(reason) => match Self::Bool.check(text)? {
                on if on == "true" => return Err(format!("cannot be true: {reason}")),
                off => Some(off),
            },
            Self::Number(number) => number.check(text),
            Self::Ratio => keep_if(text.parse().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio))),
            Self::OneOf(words) => keep_if(words.contains(&text)),
            Self::ListOf(words) => keep_if(items(text).all(|item| words.contains(&item))),
            Self::Replicas => keep_if(text == "*" || items(text).all(|item| item.is_empty() || is_replica(item))),
            Self::Text(test, _) => keep_if(test(text)),
            Self::List | Self::Path => keep_if(true),
            Self::Listen => keep_if(host_and_port(text).is_some()),
            Self::Advertise => keep_if(text.is_empty() || is_reachable(text)),
            Self::Peers => keep_if(items(text).all(is_reachable)),
        };
        checked.ok_or_else(|| self.refusal(text))
    }

    /// Checked text as Kafka describes it: parsed and printed again, with a list in its own order.
    pub fn shown(&self, text: &str) -> String {
        let text = text.trim();
        let parsed = match self.config_type() {
            ConfigType::Boolean => Some(text.to_ascii_lowercase()),
            ConfigType::Int | ConfigType::Long => text.parse::<i64>().ok().map(|number| number.to_string()),
            ConfigType::Double => text.parse::<f64>().ok().map(|number| format!("{number:?}")),
            ConfigType::List => {
                let mut seen = std::collections::BTreeSet::new();
                Some(
                    Vec::from_iter(items(text).filter(|item| seen.insert(*item) || matches!(self, Self::Replicas)))
                        .join(","),
                )
            }
            ConfigType::String => None,
        };
        parsed.unwrap_or_else(|| text.to_owned())
    }

    /// Turns `7d` or `10GB` into a number in this kind's unit. Other text is left for `check` to judge.
    pub fn without_units(&self, text: &str) -> String {
        let text = text.trim();
        let number = match self {
            // A fraction without a unit is a mistake, which `ByteSize` would round away.
            _ if text.parse::<f64>().is_ok() => None,
            Self::Number(Number { unit: Unit::Millis | Unit::Minutes, .. }) => {
                let millis = humantime::parse_duration(text).ok().map(|duration| duration.as_millis());
                let step = u128::from(self.millis_per_step());
                millis.filter(|millis| millis % step == 0).map(|millis| millis / step)
            }
            Self::Number(Number { unit: Unit::Bytes, .. }) => text.parse().ok().map(|size: ByteSize| size.0.into()),
            _ => None,
        };
        number.map_or_else(|| text.to_owned(), |number| number.to_string())
    }

    /// For a duration, how many milliseconds the number 1 stands for.
    pub fn millis_per_step(&self) -> u64 {
        if matches!(self, Self::Number(Number { unit: Unit::Minutes, .. })) { 60_000 } else { 1 }
    }

    /// The text that means "no value".
    pub fn none(&self) -> String {
        match self {
            Self::Number(Number { unlimited: Some(value), .. }) => value.to_string(),
            _ => String::new(),
        }
    }

    pub fn refusal(&self, text: &str) -> String {
        format!("must be {}, not {}", self.accepts(), quoted(text))
    }

    pub fn accepts(&self) -> String {
        match self {
            Self::Bool => "true or false".into(),
            Self::Off(_) => "false".into(),
            Self::Number(number) => number.accepts(),
            Self::Ratio => "a number from 0 to 1".into(),
            Self::OneOf(words) => format!("one of {}", words.join(", ")),
            Self::ListOf(words) => format!("a list of {}", words.join(", ")),
            Self::Replicas => "a list of PARTITION:BROKER, or *".into(),
            Self::Text(_, words) => (*words).into(),
            Self::List => "a list".into(),
            Self::Path => "a path".into(),
            Self::Listen => "HOST:PORT".into(),
            Self::Advertise => "a HOST:PORT that others can connect to".into(),
            Self::Peers => "a list of HOST:PORT that others can connect to".into(),
        }
    }

    pub fn config_type(&self) -> ConfigType {
        match self {
            Self::Bool | Self::Off(_) => ConfigType::Boolean,
            Self::Number(number) if number.max > INT => ConfigType::Long,
            Self::Number(_) => ConfigType::Int,
            Self::Ratio => ConfigType::Double,
            Self::ListOf(_) | Self::List | Self::Replicas | Self::Peers => ConfigType::List,
            Self::OneOf(_) | Self::Text(..) | Self::Path | Self::Listen | Self::Advertise => ConfigType::String,
        }
    }
}

impl Number {
    fn check(&self, text: &str) -> Option<String> {
        let value = text.parse().ok().filter(|value| (self.min..=self.max).contains(value))?;
        Some(self.unlimited.filter(|unlimited| *unlimited < 0).map_or(value, |floor| value.max(floor)).to_string())
    }

    fn accepts(&self) -> String {
        let noun = match self.unit {
            Unit::Count => "a whole number",
            Unit::Millis => "milliseconds",
            Unit::Minutes => "minutes",
            Unit::Bytes => "bytes",
        };
        match (self.min, self.max) {
            (i64::MIN, LONG) => noun.to_owned(),
            (min, LONG) => format!("{noun}, at least {min}"),
            (min, max) => format!("{noun} from {min} to {max}"),
        }
    }
}

/// The items of a comma-separated list.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(move |_| !text.trim().is_empty())
}

/// A user's text for a message: on one line, and short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

fn is_replica(item: &str) -> bool {
    item.split_once(':').is_some_and(|(partition, broker)| partition.parse::<u32>().and(broker.parse::<u32>()).is_ok())
}

fn host_and_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    let is_name = !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    (is_name || address.parse::<std::net::SocketAddrV6>().is_ok()).then_some((host, port.parse().ok()?))
}

fn is_reachable(address: &str) -> bool {
    host_and_port(address).is_some_and(|(host, port)| port != 0 && !["0.0.0.0", "[::]"].contains(&host))
}
