//! Refuses a call that a node could never carry out, before any verb is posted.

use layouts::record::Size;

use crate::{Call, Error, state::Session};

#[inline(always)]
pub fn check_limits(call: &Call<'_>, session: &Session) -> Result<(), Error> {
    if !session.may_write && call.kind.changes_key() {
        return Err(Error::read_only());
    }
    let (geometry, limit) = (&session.geometry, session.geometry.max_key_bytes());
    match (call.key.len(), call.value.len()) {
        (0, _) => Err(Error::EmptyKey),
        (bytes, _) if bytes > limit => Err(Error::KeyTooLarge { bytes, limit }),
        (_, bytes) if bytes <= geometry.segment_bytes() as usize => Ok(()),
        (key, bytes) => match Size::limit(key, geometry) {
            limit if bytes > limit => Err(Error::ValueTooLarge { bytes, limit }),
            _ => Ok(()),
        },
    }
}
