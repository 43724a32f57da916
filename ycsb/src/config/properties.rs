//! The properties of a run: gathered from files and flags, then read as typed values.
//!
//! Each value remembers where it was set, for errors. A name is known because something read it,
//! so there is no second list of names to keep in step.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    fs::File,
    io::Read,
    ops::RangeInclusive,
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, anyhow, ensure};

use super::{builtin, java};

const MAX_FILE_BYTES: u64 = 16 << 20;

struct Setting {
    value: String,
    origin: String,
    built_in: bool,
}

/// Names and values, the last setting of a name winning.
#[derive(Default)]
pub struct Properties {
    settings: BTreeMap<String, Setting>,
    known: BTreeSet<&'static str>,
}

/// The text of a small file in any of the usual encodings.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than 16 MiB");
    java::decode(&bytes)
}

impl Properties {
    /// Adds a built-in workload, or else a file.
    pub fn include(&mut self, path: &Path) -> Result<()> {
        let workload = path.to_str().and_then(builtin::workload);
        let built_in = workload.is_some();
        let entries = workload
            .map_or_else(|| read_text(path), Ok)
            .and_then(|text| java::parse(&text))
            .with_context(|| format!("cannot read -P {path:?} (a file, or a workload a to f)"))?;
        for java::Entry { line, name, value } in entries {
            let origin = match built_in {
                true => format!("workload {}", path.display()),
                false => format!("{path:?} line {line}"),
            };
            self.settings.insert(name, Setting { value, origin, built_in });
        }
        Ok(())
    }

    /// Sets one property from a flag.
    pub fn set(&mut self, name: &str, value: &str, flag: &str) {
        let setting = Setting { value: value.trim().into(), origin: flag.into(), built_in: false };
        self.settings.insert(name.trim().into(), setting);
    }

    /// Whether a built-in workload had the last word on `name`.
    pub fn is_built_in(&self, name: &str) -> bool {
        self.settings.get(name).is_some_and(|setting| setting.built_in)
    }

    /// The value as it was written.
    pub fn text(&mut self, name: &'static str) -> Option<String> {
        self.known.insert(name);
        self.settings.get(name).map(|setting| setting.value.clone())
    }

    /// An error about `name`, with its value and where that came from.
    pub fn error(&self, name: &str, problem: impl Display) -> anyhow::Error {
        match self.settings.get(name) {
            Some(Setting { value, origin, .. }) => {
                anyhow!("{name}={value:?} ({origin}): {problem}")
            }
            None => anyhow!("{name} is not set: {problem}"),
        }
    }

    /// The value as `parse` reads it. `wanted` says what `parse` accepts.
    pub fn parsed<T>(
        &mut self,
        name: &'static str,
        wanted: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(name) else { return Ok(None) };
        let hint = if text.contains('#') { "; a comment needs a line of its own" } else { "" };
        parse(&text).map(Some).ok_or_else(|| self.error(name, format!("expected {wanted}{hint}")))
    }

    /// A whole number within `range`.
    pub fn whole(
        &mut self,
        name: &'static str,
        default: u64,
        range: RangeInclusive<u64>,
    ) -> Result<u64> {
        Ok(self.ranged(name, "a whole number", range)?.unwrap_or(default))
    }

    /// A number from 0 to `most`.
    pub fn real(&mut self, name: &'static str, default: f64, most: f64) -> Result<f64> {
        Ok(self.ranged(name, "a number such as 0.5,", 0.0..=most)?.unwrap_or(default))
    }

    fn ranged<T: FromStr + PartialOrd + Display>(
        &mut self,
        name: &'static str,
        what: &str,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        let wanted = format!("{what} from {} to {}", range.start(), range.end());
        self.parsed(name, wanted, |text| text.parse().ok().filter(|number| range.contains(number)))
    }

    /// One of `choices`, in any case.
    pub fn choice(
        &mut self,
        name: &'static str,
        choices: &[&'static str],
    ) -> Result<Option<&'static str>> {
        self.parsed(name, format!("one of: {}", choices.join(", ")), |text| {
            choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text))
        })
    }

    /// `true` or `false`, and false if it is not set.
    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(self.choice(name, &["true", "false"])? == Some("true"))
    }

    /// A warning for each property that nothing has read.
    pub fn unknown(&self) -> Vec<String> {
        let unknown = self.settings.iter().filter(|(name, _)| !self.known.contains(name.as_str()));
        let warn = |(name, setting): (&String, &Setting)| {
            let name: String = name.chars().take(80).collect();
            let lower = name.to_lowercase();
            let likeness = |known: &str| strsim::jaro_winkler(&lower, known);
            let nearest = self.known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            format!(
                "unknown property {name:?} ({}) is ignored; the nearest known one is {}",
                setting.origin,
                nearest.unwrap_or(&"")
            )
        };
        unknown.map(warn).collect()
    }

    /// The properties that were both set and read. Others may be another binding's passwords.
    pub fn used(&self) -> BTreeMap<String, String> {
        let value = |&name| Some((String::from(name), self.settings.get(name)?.value.clone()));
        self.known.iter().filter_map(value).collect()
    }
}
