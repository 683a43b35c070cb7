//! How a table is declared: one row for each setting, which becomes a field of a struct and an entry in a list.

use std::path::PathBuf;
use std::time::Duration;

use crate::Overrides;
use crate::kind::{Kind, quoted};
use crate::sources::nearest;

pub(crate) struct Row<T> {
    pub name: &'static str,
    /// For a topic or group setting, Kafka's name for the node setting that gives its default.
    pub node_name: Option<&'static str>,
    pub default: &'static str,
    pub kind: Kind,
    pub help: &'static str,
    pub store: fn(&mut T, &str) -> Option<()>,
    pub load: fn(&T) -> String,
}

impl<T> Row<T> {
    /// The error is a phrase that follows the setting's name.
    pub fn set(&self, target: &mut T, text: &str) -> Result<(), String> {
        let text = self.kind.check(text)?;
        (self.store)(target, &text).ok_or_else(|| self.kind.refusal(&text))
    }

    pub fn help(&self) -> &'static str {
        self.help.trim()
    }
}

/// Sets each of a topic's or a group's own settings. As in Kafka, numbers here carry no units.
pub(crate) fn set_all<T>(rows: &[Row<T>], target: &mut T, overrides: &Overrides, of: &str) -> Result<(), String> {
    for (name, value) in overrides {
        let Some(row) = rows.iter().find(|row| row.name == name) else {
            let hint = nearest(name, rows.iter().map(|row| row.name)).map(|near| format!("; did you mean {near}?"));
            return Err(format!("{} is not a {of} setting{}", quoted(name), hint.unwrap_or_default()));
        };
        row.set(target, value).map_err(|problem| format!("{name} {problem}"))?;
    }
    Ok(())
}

/// Declares a struct, its `Default` and its list of rows. A row is its help, as a doc comment, and then
/// `field: Type, "name" [or "node name"] = "default", kind;`. Fields after `and` have no row.
macro_rules! table {
    (
        $(#[$meta:meta])*
        pub struct $table:ident in $rows:ident {
            $(
                $(#[doc = $help:literal])+
                $field:ident: $type:ty, $name:literal $(or $node_name:literal)? = $default:literal, $kind:expr;
            )+
        }
        $(and { $($(#[$extra_meta:meta])* $extra:ident: $extra_type:ty,)+ })?
    ) => {
        $(#[$meta])*
        pub struct $table {
            $($(#[doc = $help])+ pub $field: $type,)+
            $($($(#[$extra_meta])* pub $extra: $extra_type,)+)?
        }

        impl Default for $table {
            fn default() -> Self {
                Self {
                    $($field: $crate::table::Field::read($default, &$kind).expect("a default fits its type"),)+
                    $($($extra: Default::default(),)+)?
                }
            }
        }

        pub(crate) static $rows: &[$crate::table::Row<$table>] = &[$($crate::table::Row {
            name: $name,
            node_name: $crate::table::table!(@optional $($node_name)?),
            default: $default,
            kind: $kind,
            help: concat!($($help),+),
            store: |table, text| $crate::table::Field::read(text, &$kind).map(|value| table.$field = value),
            load: |table| $crate::table::Field::show(&table.$field, &$kind),
        }),+];
    };
    (@optional) => { None };
    (@optional $value:literal) => { Some($value) };
}
pub(crate) use table;

/// A type that a setting can have. It reads only text that the row's kind has checked.
pub(crate) trait Field: Sized {
    fn read(text: &str, kind: &Kind) -> Option<Self>;
    fn show(&self, kind: &Kind) -> String;
}

macro_rules! plain_fields {
    ($($type:ty),+) => {$(
        impl Field for $type {
            fn read(text: &str, _: &Kind) -> Option<Self> {
                text.parse().ok()
            }

            fn show(&self, _: &Kind) -> String {
                self.to_string()
            }
        }
    )+};
}
plain_fields!(bool, i16, i32, i64, u64, usize, String);

/// Declares an enum whose values are spelled as the given words.
macro_rules! words {
    ($(#[$meta:meta])* pub enum $name:ident { $($variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant,)+ }

        impl $name {
            const KIND: Kind = Kind::OneOf(&[$($word),+]);
        }

        impl $crate::table::Field for $name {
            fn read(text: &str, _: &Kind) -> Option<Self> {
                match text { $($word => Some(Self::$variant),)+ _ => None }
            }

            fn show(&self, _: &Kind) -> String {
                match self { $(Self::$variant => $word,)+ }.to_owned()
            }
        }
    };
}
pub(crate) use words;

impl Field for f64 {
    fn read(text: &str, _: &Kind) -> Option<Self> {
        text.parse().ok()
    }

    /// With a decimal point even when whole, as Kafka shows it.
    fn show(&self, _: &Kind) -> String {
        format!("{self:?}")
    }
}

impl Field for Duration {
    fn read(text: &str, kind: &Kind) -> Option<Self> {
        text.parse().ok().map(|steps: u64| Self::from_millis(steps * kind.millis_per_step()))
    }

    fn show(&self, kind: &Kind) -> String {
        (self.as_millis() / u128::from(kind.millis_per_step())).to_string()
    }
}

impl Field for PathBuf {
    fn read(text: &str, _: &Kind) -> Option<Self> {
        (!text.is_empty()).then(|| text.into())
    }

    fn show(&self, _: &Kind) -> String {
        self.display().to_string()
    }
}

impl Field for Vec<String> {
    fn read(text: &str, _: &Kind) -> Option<Self> {
        Some(crate::kind::items(text).map(str::to_owned).collect())
    }

    fn show(&self, _: &Kind) -> String {
        self.join(",")
    }
}

impl<T: Field> Field for Option<T> {
    fn read(text: &str, kind: &Kind) -> Option<Self> {
        if text == kind.none() { Some(None) } else { T::read(text, kind).map(Some) }
    }

    fn show(&self, kind: &Kind) -> String {
        self.as_ref().map_or_else(|| kind.none(), |value| value.show(kind))
    }
}
