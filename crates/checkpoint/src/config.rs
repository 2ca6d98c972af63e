//! JSON settings as people save them, read field by field so that an error can name its field.

use crate::error::AtPath;
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::path::Path;
use std::sync::Arc;

/// Above any real width or count, and low enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 21;

/// A JSON object from a file, with the defaults of a model family behind it.
#[derive(Clone, Debug)]
pub struct Config {
    file: Arc<Path>,
    /// The keys that lead here from the top of the file.
    path: Vec<String>,
    fields: Arc<Map<String, Value>>,
    defaults: Map<String, Value>,
}

impl Config {
    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(file, &std::fs::read_to_string(file).at(file)?)
    }

    /// As [`Config::read`], but a file that is not there has no fields.
    pub fn read_if_present(file: &Path) -> Result<Self> {
        if file.exists() { Self::read(file) } else { Self::parse(file, "{}") }
    }

    pub fn parse(file: &Path, text: &str) -> Result<Self> {
        let fields = serde_json::from_str(&standard_json(text))
            .map_err(|cause| Error::file(file, format!("is not a valid JSON object: {cause}")))?;
        Ok(Self::from_fields(file, fields))
    }

    pub(crate) fn from_fields(file: &Path, fields: Map<String, Value>) -> Self {
        let (path, defaults) = Default::default();
        Self { file: file.into(), path, fields: Arc::new(fields), defaults }
    }

    /// The fields of a JSON object that were derived from that file.
    pub(crate) fn from_value(file: &Path, object: &Value) -> Self {
        Self::from_fields(file, object.as_object().cloned().unwrap_or_default())
    }

    pub(crate) fn file(&self) -> &Path {
        &self.file
    }

    /// Puts the fields of a JSON object behind the file's and behind any earlier defaults.
    #[must_use]
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut config = self.clone();
        for (key, value) in defaults.as_object().into_iter().flatten() {
            config.defaults.entry(key).or_insert_with(|| value.clone());
        }
        config
    }

    /// The same without those fields, here and in any nested object.
    pub(crate) fn without(&self, keys: &[&str]) -> Self {
        fn strip(fields: &mut Map<String, Value>, keys: &[&str]) {
            fields.retain(|key, _| !keys.contains(&key.as_str()));
            fields
                .values_mut()
                .filter_map(Value::as_object_mut)
                .for_each(|nested| strip(nested, keys));
        }
        let mut config = self.clone();
        strip(Arc::make_mut(&mut config.fields), keys);
        config
    }

    /// A nested object. One that is unset has no fields.
    pub fn section(&self, key: &str) -> Result<Self> {
        let fields = self.optional(key)?.unwrap_or_default();
        let path = self.path.iter().cloned().chain([key.into()]).collect();
        Ok(Self { file: self.file.clone(), path, fields: Arc::new(fields), defaults: Map::new() })
    }

    /// Whether the file gives the field a value other than null.
    pub fn has(&self, key: &str) -> bool {
        self.fields.get(key).is_some_and(|value| !value.is_null())
    }

    /// The file's own fields.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// A field that must have a value. If it is absent or null, the default serves.
    pub fn get<T: Setting>(&self, key: &str) -> Result<T> {
        let value = if self.has(key) { self.fields.get(key) } else { self.defaults.get(key) };
        self.convert(key, value)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// A field that null switches off. If it is absent, the default serves.
    pub fn optional<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        self.convert(key, self.fields.get(key).or(self.defaults.get(key)))
    }

    /// A switch that is off unless the file or the defaults set it.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    /// A width or a count, which is at least 1.
    pub fn size(&self, key: &str) -> Result<usize> {
        let size = self.get(key)?;
        if (1..=MAX_SIZE).contains(&size) {
            return Ok(size);
        }
        Err(self.error(key, format!("must be between 1 and {MAX_SIZE}, not {size}")))
    }

    /// As [`Config::size`], where 0 or no value means that there is no such thing.
    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        match self.optional::<usize>(key)? {
            None | Some(0) => Ok(None),
            Some(_) => self.size(key).map(Some),
        }
    }

    /// A number above 0, such as a scale or a base.
    pub fn positive(&self, key: &str) -> Result<f64> {
        let number = self.get(key)?;
        if number > 0.0 {
            return Ok(number);
        }
        Err(self.error(key, format!("must be above 0, not {number}")))
    }

    /// Refuses an option unless it is unset or has the one value that Kiln implements.
    pub fn only(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        let same_number = |value: &Value| value.is_number() && value.as_f64() == supported.as_f64();
        match self.fields.get(key) {
            Some(value) if !value.is_null() && *value != supported && !same_number(value) => {
                Err(self.unsupported(key, &supported.to_string()))
            }
            _ => Ok(()),
        }
    }

    /// The error for a field whose value Kiln does not implement.
    pub fn unsupported(&self, key: &str, supported: &str) -> Error {
        let value = self.fields.get(key).unwrap_or(&Value::Null);
        self.error(key, format!("is {value}, which is not supported; Kiln supports {supported}"))
    }

    pub fn error(&self, key: &str, problem: impl Into<String>) -> Error {
        let field = self.path.iter().map(|step| format!("{step}.")).collect::<String>() + key;
        Error::Config { file: self.file.to_path_buf(), field, problem: problem.into() }
    }

    pub(crate) fn path(&self) -> &[String] {
        &self.path
    }

    fn convert<T: Setting>(&self, key: &str, value: Option<&Value>) -> Result<Option<T>> {
        let wrong = |value| self.error(key, format!("must be {}, not {value}", T::expected()));
        let value = value.filter(|value| !value.is_null());
        value.map(|value| T::from_json(value).ok_or_else(|| wrong(value))).transpose()
    }
}

/// A type that a field can have.
pub trait Setting: Sized {
    fn expected() -> String;
    fn from_json(value: &Value) -> Option<Self>;
}

macro_rules! setting {
    ($type:ty, $expected:literal, $read:expr) => {
        impl Setting for $type {
            fn expected() -> String {
                $expected.into()
            }

            fn from_json(value: &Value) -> Option<Self> {
                $read(value)
            }
        }
    };
}

setting!(bool, "true or false", Value::as_bool);
setting!(f64, "a number", number);
setting!(f32, "a number", |value| number(value).map(|number| number as f32));
setting!(String, "a string", |value: &Value| value.as_str().map(String::from));
setting!(Map<String, Value>, "an object", |value: &Value| value.as_object().cloned());
setting!(usize, "a whole number", |value: &Value| {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|n| n as usize)
});

/// transformers saves an infinity as `{"__float__": "Infinity"}`.
fn number(value: &Value) -> Option<f64> {
    value.as_f64().or((value["__float__"] == "Infinity").then_some(1e308))
}

/// A lone value counts as a list of one, as end tokens are written both ways.
impl<T: Setting> Setting for Vec<T> {
    fn expected() -> String {
        format!("a list in which each item is {}", T::expected())
    }

    fn from_json(value: &Value) -> Option<Self> {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        items.iter().map(T::from_json).collect()
    }
}

/// Drops a byte order mark, and replaces the words that Python writes for numbers that JSON lacks.
/// NaN becomes text, so that it is an error only in a field that is read.
fn standard_json(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    for character in text.trim_start_matches('\u{feff}').chars() {
        json.push(character);
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        for (word, stand_in) in [("Infinity", "1e308"), ("NaN", "\"NaN\"")] {
            if !in_string && json.ends_with(word) {
                json.replace_range(json.len() - word.len().., stand_in);
            }
        }
    }
    json
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn config(text: &str) -> Config {
        Config::parse(Path::new("config.json"), text).unwrap()
    }

    #[test]
    fn reads_what_python_and_editors_write() {
        let text = r#"{"limit": [0, Infinity], "loss": NaN, "name": "a \" NaN", "width": 64.0}"#;
        let config = config(&format!("\u{feff}{text}"));
        assert_eq!(config.get::<Vec<f32>>("limit").unwrap(), [0.0, f32::INFINITY]);
        let saved = self::config(r#"{"limit": [0.0, {"__float__": "Infinity"}]}"#);
        assert_eq!(saved.get::<Vec<f32>>("limit").unwrap(), [0.0, f32::INFINITY]);
        let refusal = config.optional::<f32>("loss").unwrap_err().to_string();
        assert!(refusal.contains("`loss` must be a number, not \"NaN\""), "{refusal}");
        assert_eq!(config.get::<String>("name").unwrap(), "a \" NaN");
        assert_eq!(config.size("width").unwrap(), 64);
    }

    #[test]
    fn null_switches_an_option_off_and_absence_takes_the_default() {
        let config = config(r#"{"a": null}"#).with_defaults(json!({"a": 1, "b": 2}));
        assert_eq!(config.optional_size("a").unwrap(), None);
        assert_eq!(config.optional_size("b").unwrap(), Some(2));
        assert_eq!(config.size("a").unwrap(), 1);
    }

    #[test]
    fn errors_name_the_file_and_the_field() {
        let text = config(r#"{"text": {"heads": 2.5, "layers": 0}}"#).section("text").unwrap();
        let error = |key| text.size(key).unwrap_err().to_string();
        assert_eq!(error("heads"), "config.json: `text.heads` must be a whole number, not 2.5");
        assert!(error("layers").contains("`text.layers` must be between 1 and"));
        assert_eq!(error("width"), "config.json: `text.width` is missing");
    }
}
