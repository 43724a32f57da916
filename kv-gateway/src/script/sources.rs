//! The scripts that a gateway knows by their SHA-1. It forgets the oldest, and clients then load them again.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use crate::commands::Fault;

/// Compiling is outside a script's limits, and recurses for each operator of an expression. So its text is bounded.
const MOST_SOURCE_BYTES: usize = 64 << 10;
const MOST_KEPT_BYTES: usize = 32 << 20;
const MOST_KEPT: usize = 10_000;

pub type Name = [u8; 40];

pub fn name_of(text: &[u8]) -> Name {
    let digest = sha1_smol::Sha1::from(text).digest().to_string();
    digest.as_bytes().try_into().expect("it has 40 digits")
}

#[derive(Clone)]
pub struct Source {
    pub name: Name,
    /// Without its `#!lua` line, but with that line's end.
    pub code: Arc<[u8]>,
    pub only_reads: bool,
}

impl Source {
    pub fn new(text: &[u8]) -> Result<Self, Fault> {
        if text.len() > MOST_SOURCE_BYTES {
            return Err(format!("ERR a script has at most {MOST_SOURCE_BYTES} bytes").into());
        }
        let first_line = text
            .split(|&it| it == b'\n')
            .next()
            .filter(|it| it.starts_with(b"#!lua"))
            .unwrap_or_default();
        let only_reads = first_line.split(|it| b"=, \r".contains(it)).any(|it| it == b"no-writes");
        Ok(Self { name: name_of(text), code: text[first_line.len()..].into(), only_reads })
    }
}

#[derive(Default)]
pub struct Scripts(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    by_name: HashMap<Name, Source>,
    by_age: VecDeque<Name>,
    bytes: usize,
}

impl Scripts {
    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keep(&self, source: &Source) {
        let kept = &mut *self.lock();
        if kept.by_name.insert(source.name, source.clone()).is_none() {
            kept.by_age.push_back(source.name);
            kept.bytes += source.code.len();
        }
        while (kept.bytes > MOST_KEPT_BYTES || kept.by_age.len() > MOST_KEPT)
            && let Some(oldest) = kept.by_age.pop_front().and_then(|it| kept.by_name.remove(&it))
        {
            kept.bytes -= oldest.code.len();
        }
    }

    pub fn find(&self, name: &[u8]) -> Option<Source> {
        let name = Name::try_from(name).ok()?.map(|it| it.to_ascii_lowercase());
        self.lock().by_name.get(&name).cloned()
    }

    pub fn clear(&self) {
        *self.lock() = Kept::default();
    }
}
