//! Typed access to JSON values that know their own path. Null means unset, and keys that nobody
//! asks for are ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, Result, excerpt};

/// A value, and where it is in the request.
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: String,
}

#[derive(Clone)]
pub struct Object<'a> {
    pub map: &'a Map<String, Value>,
    pub path: String,
}

pub trait FromField<'a>: Sized {
    fn from_field(field: &Field<'a>) -> Result<Self>;
}

impl<'a> Field<'a> {
    pub fn read<T: FromField<'a>>(&self) -> Result<T> {
        T::from_field(self)
    }

    pub fn invalid(&self, reason: impl Display) -> ApiError {
        ApiError::invalid(&self.path, reason)
    }

    pub fn expected(&self, what: impl Display) -> ApiError {
        let found = match self.value {
            Value::String(text) => format!("the string '{}'", excerpt(text)),
            Value::Array(_) => "an array".into(),
            Value::Object(_) => "an object".into(),
            scalar => scalar.to_string(),
        };
        self.invalid(format!("must be {what}, not {found}"))
    }

    /// Also takes `3.0`, and saturates, so that an absurd limit is just a large one.
    pub fn integer(&self) -> Result<i128> {
        let number = self.value.as_number();
        let whole = || Some(number?.as_f64().filter(|float| float.fract() == 0.0)? as i128);
        number.and_then(|n| n.as_i128()).or_else(whole).ok_or_else(|| self.expected("an integer"))
    }

    pub fn within(&self, range: RangeInclusive<usize>) -> Result<usize> {
        let value = self.integer()?.min(usize::MAX as i128);
        usize::try_from(value).ok().filter(|value| range.contains(value)).ok_or_else(|| match range
            .into_inner()
        {
            (least, usize::MAX) => self.expected(format!("at least {least}")),
            (least, most) => self.expected(format!("from {least} to {most}")),
        })
    }

    pub fn one_of(&self, words: &[&'static str]) -> Result<&'static str> {
        let word = words.iter().find(|word| self.value == **word);
        word.copied().ok_or_else(|| self.expected(format!("one of {}", words.join(", "))))
    }

    /// A list of at most `most` items.
    pub fn list<T: FromField<'a>>(&self, most: usize) -> Result<Vec<T>> {
        let items = self.value.as_array().ok_or_else(|| self.expected("an array"))?;
        if items.len() > most {
            return Err(self.invalid(format!("has {} items; the limit is {most}", items.len())));
        }
        let item = |(index, value)| Field { value, path: format!("{}[{index}]", self.path) }.read();
        items.iter().enumerate().map(item).collect()
    }
}

impl<'a> Object<'a> {
    pub fn root(value: &'a Value) -> Result<Self> {
        let body: Self = Field { value, path: "body".into() }.read()?;
        Ok(Self { path: String::new(), ..body })
    }

    pub fn path_of(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }

    pub fn field(&self, key: &str) -> Option<Field<'a>> {
        let value = self.map.get(key).filter(|value| !value.is_null())?;
        Some(Field { value, path: self.path_of(key) })
    }

    /// The first that is set, of several spellings.
    pub fn any_field(&self, keys: &[&str]) -> Option<Field<'a>> {
        keys.iter().find_map(|key| self.field(key))
    }

    pub fn optional<T: FromField<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.field(key).map(|field| field.read()).transpose()
    }

    pub fn required<T: FromField<'a>>(&self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "is required"))
    }

    pub fn or_default<T: FromField<'a> + Default>(&self, key: &str) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or_default())
    }

    pub fn within(&self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        self.field(key).map(|field| field.within(range)).transpose()
    }

    pub fn one_of(&self, key: &str, words: &[&'static str]) -> Result<Option<&'static str>> {
        self.field(key).map(|field| field.one_of(words)).transpose()
    }

    /// The `type` of a union's member, which must be one of these.
    pub fn kind(&self, kinds: &[&'static str]) -> Result<&'static str> {
        self.required::<Field>("type")?.one_of(kinds)
    }

    pub fn invalid(&self, key: &str, reason: impl Display) -> ApiError {
        ApiError::invalid(self.path_of(key), reason)
    }

    pub fn to_value(&self) -> Value {
        Value::Object(self.map.clone())
    }
}

impl<'a> FromField<'a> for Field<'a> {
    fn from_field(field: &Field<'a>) -> Result<Self> {
        Ok(Self { value: field.value, path: field.path.clone() })
    }
}

impl<'a> FromField<'a> for Object<'a> {
    fn from_field(field: &Field<'a>) -> Result<Self> {
        let map = field.value.as_object().ok_or_else(|| field.expected("an object"))?;
        Ok(Self { map, path: field.path.clone() })
    }
}

impl<'a, T: FromField<'a>> FromField<'a> for Vec<T> {
    fn from_field(field: &Field<'a>) -> Result<Self> {
        field.list(usize::MAX)
    }
}

impl<'a> FromField<'a> for &'a str {
    fn from_field(field: &Field<'a>) -> Result<Self> {
        field.value.as_str().ok_or_else(|| field.expected("a string"))
    }
}

impl FromField<'_> for String {
    fn from_field(field: &Field) -> Result<Self> {
        field.read::<&str>().map(Self::from)
    }
}

impl FromField<'_> for bool {
    fn from_field(field: &Field) -> Result<Self> {
        field.value.as_bool().ok_or_else(|| field.expected("true or false"))
    }
}

impl FromField<'_> for f32 {
    fn from_field(field: &Field) -> Result<Self> {
        field.value.as_f64().map(|number| number as f32).ok_or_else(|| field.expected("a number"))
    }
}

impl FromField<'_> for usize {
    fn from_field(field: &Field) -> Result<Self> {
        field.within(0..=usize::MAX)
    }
}

impl FromField<'_> for u32 {
    fn from_field(field: &Field) -> Result<Self> {
        field.within(0..=u32::MAX as usize).map(|number| number as u32)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_names_the_whole_path() {
        let value = json!({"messages": [{"role": "user"}, {"role": 7}]});
        let messages: Vec<Object> = Object::root(&value).unwrap().required("messages").unwrap();
        let error = messages[1].required::<&str>("role").unwrap_err();
        assert_eq!(error.message, "messages[1].role: must be a string, not 7");
        assert_eq!(error.param.as_deref(), Some("messages[1].role"));
    }

    #[test]
    fn integers_may_be_whole_floats_of_any_size() {
        let count = |value: Value| Field { value: &value, path: "n".into() }.read::<usize>().ok();
        assert_eq!(count(json!(3.0)), Some(3));
        assert_eq!(count(json!(1e300)), Some(usize::MAX));
        for wrong in [json!(1.5), json!(-1), json!(-1e300), json!("3"), json!(true)] {
            assert_eq!(count(wrong), None);
        }
    }
}
