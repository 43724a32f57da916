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

use super::{advice, builtin, java};

/// YCSB-cpp's and go-ycsb's names for properties, and the original's.
const SYNONYMS: [(&str, &str); 2] =
    [("field_len_dist", "fieldlengthdistribution"), ("fieldlengthminimum", "minfieldlength")];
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
    /// Those that are known but change nothing in this workload, and why.
    unused: BTreeMap<&'static str, String>,
}

/// The text of a small file in any of the usual encodings.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is larger than 16 MiB");
    java::decode(&bytes)
}

/// A number or a word without the quotes, or the comment after it, that TOML and shells allow. Neither
/// can be part of one.
fn bare(value: &str) -> &str {
    let value = value.split('#').next().unwrap_or(value).trim_end();
    ['"', '\''].iter().find_map(|&it| value.strip_prefix(it)?.strip_suffix(it)).unwrap_or(value)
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
            self.insert(&name, Setting { value, origin, built_in });
        }
        Ok(())
    }

    /// Sets one property from a flag.
    pub fn set(&mut self, name: &str, value: &str, flag: &str) {
        let setting = Setting { value: value.trim().into(), origin: flag.into(), built_in: false };
        self.insert(name.trim(), setting);
    }

    fn insert(&mut self, name: &str, setting: Setting) {
        let name = SYNONYMS.iter().find(|it| it.0 == name).map_or(name, |it| it.1);
        self.settings.insert(name.into(), setting);
    }

    /// Has `name` warned about if the user set it, since it changes nothing for this reason.
    pub fn unused(&mut self, name: &'static str, why: impl Display) {
        self.known.insert(name);
        self.unused.insert(name, why.to_string());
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
        parse(bare(&text)).map(Some).ok_or_else(|| self.error(name, format!("expected {wanted}")))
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

    /// `true` or `false`, or 1 or 0 as in YCSB-cpp, and false if it is not set.
    pub fn flag(&mut self, name: &'static str) -> Result<bool> {
        Ok(matches!(self.choice(name, &["true", "false", "1", "0"])?, Some("true" | "1")))
    }

    /// A warning for each property that nothing has read, or that is [unused](Self::unused).
    pub fn warnings(&self) -> Vec<String> {
        let warn = |(name, Setting { origin, built_in, .. }): (&String, &Setting)| {
            if self.known.contains(name.as_str()) {
                let why = self.unused.get(name.as_str()).filter(|_| !built_in)?;
                return Some(format!("{name} ({origin}) has no effect: {why}"));
            }
            let name: String = name.chars().take(80).collect();
            let advice = advice::for_unknown(&name, self.known.iter().copied());
            let advice = advice.map(|it| format!("; {it}")).unwrap_or_default();
            Some(format!("unknown property {name:?} ({origin}) is ignored{advice}"))
        };
        self.settings.iter().filter_map(warn).collect()
    }

    /// The properties that were both set and read. Others may be another binding's passwords.
    pub fn used(&self) -> BTreeMap<String, String> {
        let value = |&name| Some((String::from(name), self.settings.get(name)?.value.clone()));
        self.known.iter().filter_map(value).collect()
    }
}
