//! A key as an update has read it, with the changes that the update is to write.

use std::time::{Duration, SystemTime};

use layouts::Moment;

use crate::{
    Call, Revision,
    protocol::op::Outcome,
    types::{Edit, Kind},
};

/// What [`Client::update`](crate::Client::update) shows of a key. Changing it changes the key.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    read: Option<Revision>,
    content: Option<Content>,
    /// When the key was read, on the node's clock.
    now: Moment,
    has_new_value: bool,
    is_changed: bool,
}

#[derive(Clone, Debug)]
struct Content {
    /// Its length, if it was not read.
    value: Result<Vec<u8>, usize>,
    expiry: Moment,
}

const UNREAD: &str = "an update asked for a value that it has not read";

fn time(moment: Moment) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(moment.0)
}

impl Draft {
    /// From what a get or a metadata came to, and its batch's values.
    pub(super) fn new(outcome: &Outcome, values: &[u8], now: Moment) -> Self {
        let (value, version, expiry) = match *outcome {
            Outcome::Value(ref range, version, expiry) => {
                (Ok(values[range.clone()].to_vec()), version, expiry)
            }
            Outcome::Described(it) => (Err(it.value_len()), it.version, it.expiry),
            _ => return Self { now, ..Self::default() },
        };
        let (read, content) = (Revision::of(version, expiry), Content { value, expiry });
        Self { read: Some(read), content: Some(content), now, ..Self::default() }
    }

    /// The conditional write that makes the key so, unless it needs none.
    pub(super) fn write<'a>(&'a self, key: &'a [u8]) -> Option<Call<'a>> {
        let edit = match &self.content {
            _ if !self.is_changed => return None,
            None => return Some(Call::new(Kind::IfUnchanged(self.read?, Edit::Delete), key, &[])),
            Some(_) if self.has_new_value => Edit::Store,
            Some(_) => Edit::Renew,
        };
        let value = if edit == Edit::Store { self.value()? } else { &[] };
        let kind = self.read.map_or(Kind::PutIfAbsent, |it| Kind::IfUnchanged(it, edit));
        Some(Call::new(kind, key, value).until(self.content.as_ref()?.expiry))
    }

    /// The key's revision when it was read, or none if it was absent.
    #[doc(hidden)]
    pub fn revision(&self) -> Option<Revision> {
        self.read
    }

    /// Whether it has been changed since then, by this update or an earlier one of its batch.
    #[doc(hidden)]
    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// The time on the node's clock, by which keys expire.
    pub fn now(&self) -> SystemTime {
        time(self.now)
    }

    /// Whether the key is present.
    pub fn is_present(&self) -> bool {
        self.content.is_some()
    }

    /// The length of its value, if it is present.
    pub fn value_len(&self) -> Option<usize> {
        Some(self.content.as_ref()?.value.as_ref().map_or_else(|&it| it, Vec::len))
    }

    /// Whether it is present, and its [`Update`](crate::Update) has read only the length of its value.
    /// [`Self::value`] then panics.
    #[doc(hidden)]
    pub fn lacks_value(&self) -> bool {
        self.content.as_ref().is_some_and(|it| it.value.is_err())
    }

    /// Its value, if it is present.
    pub fn value(&self) -> Option<&[u8]> {
        Some(self.content.as_ref()?.value.as_ref().expect(UNREAD))
    }

    /// Likewise, to be changed in place. An absent key becomes present, with an empty value.
    pub fn value_mut(&mut self) -> &mut Vec<u8> {
        self.new_value().as_mut().expect(UNREAD)
    }

    /// Replaces its value. A key that is present keeps its expiry.
    pub fn set_value(&mut self, value: impl Into<Vec<u8>>) {
        *self.new_value() = Ok(value.into());
    }

    fn new_value(&mut self) -> &mut Result<Vec<u8>, usize> {
        (self.has_new_value, self.is_changed) = (true, true);
        let empty = Content { value: Ok(Vec::new()), expiry: Moment::NEVER };
        &mut self.content.get_or_insert(empty).value
    }

    /// When it expires, if it is present and does.
    pub fn expiry(&self) -> Option<SystemTime> {
        self.content.as_ref().map(|it| it.expiry).filter(|&it| it != Moment::NEVER).map(time)
    }

    /// Gives a key that is present a new expiry, or with `None` makes it permanent. A time that is not
    /// after [now](Self::now) deletes it.
    pub fn set_expiry(&mut self, expiry: impl Into<Option<SystemTime>>) {
        let moment = |time: SystemTime| {
            let micros =
                time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_micros();
            Moment(micros.min((Moment::NEVER.0 - 1).into()) as u64)
        };
        match (&mut self.content, expiry.into().map_or(Moment::NEVER, moment)) {
            (Some(_), expiry) if expiry <= self.now => _ = self.delete(),
            (Some(content), expiry) if expiry != content.expiry => {
                (content.expiry, self.is_changed) = (expiry, true);
            }
            _ => {}
        }
    }

    /// Deletes the key, and says whether it was present.
    pub fn delete(&mut self) -> bool {
        let was_present = self.content.take().is_some();
        self.is_changed |= was_present;
        was_present
    }
}
