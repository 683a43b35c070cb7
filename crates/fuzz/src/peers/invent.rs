//! Makes a value of any type that can be deserialised, from choices.

use serde::de::value::Error;
use serde::de::{
    DeserializeOwned, DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use crate::choices::Choices;

/// `None` if the type refuses what was chosen.
pub(super) fn invent<T: DeserializeOwned>(choices: &mut Choices) -> Option<T> {
    T::deserialize(Inventor(choices)).ok()
}

struct Inventor<'a, 'b>(&'a mut Choices<'b>);

/// With the number of elements that are left, or the variant that was chosen.
struct Within<'a, 'b>(&'a mut Choices<'b>, usize);

impl<'a, 'b> Inventor<'a, 'b> {
    fn collection(self) -> Within<'a, 'b> {
        let count = *self.0.among(&[1, 0, 2, 3]);
        Within(self.0, count)
    }
}

macro_rules! methods {
    ($($($name:ident)|+ ($($argument:tt: $type:ty),*) => |$this:ident, $visitor:ident| $body:expr;)*) => {
        $(methods!(@each [$($name)+] ($($argument: $type),*) $this $visitor $body);)*
    };
    (@each [] $($rest:tt)*) => {};
    (@each [$name:ident $($more:ident)*] ($($argument:tt: $type:ty),*) $this:ident $visitor:ident $body:expr) => {
        fn $name<V: Visitor<'de>>(self, $($argument: $type,)* $visitor: V) -> Result<V::Value, Error> {
            let $this = self;
            $body
        }
        methods!(@each [$($more)*] ($($argument: $type),*) $this $visitor $body);
    };
}

type Names = &'static [&'static str];

impl<'de> Deserializer<'de> for Inventor<'_, '_> {
    type Error = Error;

    methods! {
        deserialize_bool() => |this, visitor| visitor.visit_bool(this.0.one_in(2));
        deserialize_i8() => |this, visitor| visitor.visit_i8(this.0.number(8) as _);
        deserialize_i16() => |this, visitor| visitor.visit_i16(this.0.number(16) as _);
        deserialize_i32() => |this, visitor| visitor.visit_i32(this.0.number(32) as _);
        deserialize_i64 | deserialize_f32 | deserialize_f64 () => |this, visitor| visitor.visit_i64(this.0.number(64));
        deserialize_u8() => |this, visitor| visitor.visit_u8(this.0.byte());
        deserialize_u16() => |this, visitor| visitor.visit_u16(this.0.number(16) as _);
        deserialize_u32() => |this, visitor| visitor.visit_u32(this.0.number(32) as _);
        deserialize_u64() => |this, visitor| visitor.visit_u64(this.0.number(64) as _);
        deserialize_u128() => |this, visitor| visitor.visit_u128(this.0.number(64) as _);
        deserialize_str | deserialize_string () =>
            |this, visitor| visitor.visit_str(&String::from_utf8_lossy(this.0.bytes(8)));
        // As long as a UUID.
        deserialize_bytes | deserialize_byte_buf () => |this, visitor| visitor.visit_bytes(&[this.0.byte(); 16]);
        deserialize_option() =>
            |this, visitor| if this.0.one_in(2) { visitor.visit_some(this) } else { visitor.visit_none() };
        deserialize_unit() => |_this, visitor| visitor.visit_unit();
        deserialize_unit_struct(_: &'static str) => |_this, visitor| visitor.visit_unit();
        deserialize_newtype_struct(_: &'static str) => |this, visitor| visitor.visit_newtype_struct(this);
        deserialize_seq() => |this, visitor| visitor.visit_seq(this.collection());
        deserialize_map() => |this, visitor| visitor.visit_map(this.collection());
        deserialize_tuple(count: usize) => |this, visitor| visitor.visit_seq(Within(this.0, count));
        deserialize_tuple_struct(_: &'static str, count: usize) => |this, visitor| this.deserialize_tuple(count, visitor);
        deserialize_struct(_: &'static str, fields: Names) => |this, visitor| this.deserialize_tuple(fields.len(), visitor);
        deserialize_enum(_: &'static str, variants: Names) => |this, visitor| {
            let variant = this.0.below(variants.len());
            visitor.visit_enum(Within(this.0, variant))
        };
        deserialize_any | deserialize_char | deserialize_identifier | deserialize_ignored_any () =>
            |_this, _visitor| Err(Error::custom("no message has such a field"));
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl<'de> SeqAccess<'de> for Within<'_, '_> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else { return Ok(None) };
        self.1 = left;
        seed.deserialize(Inventor(self.0)).map(Some)
    }
}

impl<'de> MapAccess<'de> for Within<'_, '_> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        self.next_element_seed(seed)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        seed.deserialize(Inventor(self.0))
    }
}

impl<'de, 'a, 'b> EnumAccess<'de> for Within<'a, 'b> {
    type Error = Error;
    type Variant = Inventor<'a, 'b>;

    fn variant_seed<V: DeserializeSeed<'de>>(self, seed: V) -> Result<(V::Value, Self::Variant), Error> {
        Ok((seed.deserialize((self.1 as u32).into_deserializer())?, Inventor(self.0)))
    }
}

impl<'de> VariantAccess<'de> for Inventor<'_, '_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Error> {
        seed.deserialize(self)
    }

    methods! {
        tuple_variant(count: usize) => |this, visitor| this.deserialize_tuple(count, visitor);
        struct_variant(fields: Names) => |this, visitor| this.deserialize_tuple(fields.len(), visitor);
    }
}
