//! A value as etcd stores it: its format as one byte, and then postcard.

use serde::{Serialize, de::DeserializeOwned};

use crate::{Map, Registration, Settings};

const FIRST: u8 = 1;
/// Of a map with hash tags. Release 0.1 would place its keys wrongly, and refuses this format.
const WITH_HASH_TAGS: u8 = 2;

pub(crate) trait Record: Serialize + DeserializeOwned {
    fn format(&self) -> u8 {
        FIRST
    }

    /// What a stored value means in a format, if it has a meaning there.
    fn in_format(self, format: u8) -> Option<Self> {
        (format == FIRST).then_some(self)
    }

    fn to_record(&self) -> Vec<u8> {
        postcard::to_extend(self, vec![self.format()]).expect("a Vec grows")
    }

    fn from_record(record: &[u8]) -> Option<Self> {
        let (&format, rest) = record.split_first()?;
        postcard::from_bytes::<Self>(rest).ok()?.in_format(format)
    }
}

impl Record for Registration {}

/// With the seed of their map.
impl Record for (u64, Settings) {}

impl Record for Map {
    fn format(&self) -> u8 {
        if self.has_hash_tags { WITH_HASH_TAGS } else { FIRST }
    }

    fn in_format(self, format: u8) -> Option<Self> {
        let map = Self { has_hash_tags: format == WITH_HASH_TAGS, ..self };
        (map.format() == format).then_some(map)
    }
}
