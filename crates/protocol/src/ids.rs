//! A type for each kind of number, so that they cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl $name {
            /// On the wire a negative number means "none".
            pub fn from_wire(number: $inner) -> Option<Self> {
                (number >= 0).then_some(Self(number))
            }

            pub fn to_wire(this: Option<Self>) -> $inner {
                this.map_or(-1, |this| this.0)
            }
        }

        impl Add<$inner> for $name {
            type Output = Self;

            fn add(self, other: $inner) -> Self {
                Self(self.0 + other)
            }
        }

        impl Sub for $name {
            type Output = $inner;

            fn sub(self, other: Self) -> $inner {
                self.0 - other.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

numbers! {
    /// A record's place in its partition.
    Offset(i64);
    /// Milliseconds since 1970.
    Timestamp(i64);
    /// A node's id. They start at 1.
    BrokerId(i32);
    /// Rises each time that a node's process registers.
    BrokerEpoch(i64);
    /// Rises at each election of a partition's leader, and never outlives the leader's process.
    LeaderEpoch(i32);
    /// Rises at each change to a partition's metadata.
    PartitionEpoch(i32);
    ProducerId(i64);
    ProducerEpoch(i16);
}

/// Names one life of a topic: a topic that is deleted and created again has a new id. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TopicId(pub Uuid);

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.simple().fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.index)
    }
}
