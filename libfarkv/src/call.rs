//! One call as C describes it, and how its answer is written back.

use std::{
    ffi::c_void,
    ops::Range,
    ptr::{null, null_mut},
    time::Duration,
};

use kv_client::{Call, Error, Reply};

use crate::status::{FARKV_MISSING, FARKV_OK, FARKV_REJECTED, Failure, farkv_status};

/// What a call does. Each but `FARKV_PERSIST` is the Rust client's method of the same name.
pub type farkv_operation = u32;

/// Sets `buffer` to a copy of the value, which the caller gives to `farkv_free`.
pub const FARKV_GET: farkv_operation = 1;
/// Reads the value into `buffer`.
pub const FARKV_GET_INTO: farkv_operation = 2;
/// Reads the value's bytes from offset `number` on, as many as `buffer` holds.
pub const FARKV_GET_RANGE_INTO: farkv_operation = 3;
/// Reads no value.
pub const FARKV_CONTAINS: farkv_operation = 4;
/// Likewise, and a store that evicts keeps the key for a while.
pub const FARKV_TOUCH: farkv_operation = 5;
/// Sets `length` and `ttl_ms`.
pub const FARKV_METADATA: farkv_operation = 6;
/// Stores `value`.
pub const FARKV_PUT: farkv_operation = 7;
/// Stores `value` if the key is absent.
pub const FARKV_PUT_IF_ABSENT: farkv_operation = 8;
/// Likewise, and touches a key that is present.
pub const FARKV_PUT_OR_TOUCH: farkv_operation = 9;
/// Stores `value` if the key has `version`.
pub const FARKV_COMPARE_AND_SWAP: farkv_operation = 10;
/// Deletes the key.
pub const FARKV_DELETE: farkv_operation = 11;
/// Deletes the key if it has `version`.
pub const FARKV_DELETE_VERSION: farkv_operation = 12;
/// Adds `number` to a decimal value, and sets `number` to the sum.
pub const FARKV_INCREMENT: farkv_operation = 13;
/// Likewise, and gives `ttl_ms` only to a key that has no expiry.
pub const FARKV_INCREMENT_WITHIN: farkv_operation = 14;
/// Makes the key expire after `ttl_ms`. With 0 it expires at once.
pub const FARKV_EXPIRE: farkv_operation = 15;
/// Takes the key's expiry away.
pub const FARKV_PERSIST: farkv_operation = 16;

/// One call on one key, and its answer. Start from zeros, and set what the operation uses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct farkv_call {
    /// In.
    pub operation: farkv_operation,
    /// Out.
    pub status: farkv_status,
    /// In.
    pub key: *const c_void,
    /// In.
    pub key_len: usize,
    /// In: what a write stores.
    pub value: *const c_void,
    /// In.
    pub value_len: usize,
    /// In: where a read goes. For `FARKV_GET` it is out.
    pub buffer: *mut c_void,
    /// In.
    pub buffer_len: usize,
    /// Out: how many bytes were read, or how many the value has.
    pub length: usize,
    /// In: the condition. Out: the version that was found or stored, or 0.
    pub version: u64,
    /// The time to live, or 0 for none.
    pub ttl_ms: u64,
    /// For an increment, and for a range.
    pub number: i64,
    /// Must be zeros. A later release may give them a meaning.
    pub reserved: [u64; 3],
}

impl farkv_call {
    pub(crate) fn new(operation: farkv_operation, key: *const c_void, key_len: usize) -> Self {
        let (value, buffer, status) = (null(), null_mut(), FARKV_OK);
        let (value_len, buffer_len, length, version, ttl_ms, number) = Default::default();
        Self {
            operation,
            status,
            key,
            key_len,
            value,
            value_len,
            buffer,
            buffer_len,
            length,
            version,
            ttl_ms,
            number,
            reserved: [0; 3],
        }
    }

    pub(crate) fn fills_buffer(&self) -> bool {
        matches!(self.operation, FARKV_GET_INTO | FARKV_GET_RANGE_INTO)
    }

    /// `buffer` is the number of its buffer within its batch.
    pub(crate) fn to_call<'a>(
        self,
        key: &'a [u8],
        value: &'a [u8],
        buffer: usize,
    ) -> Result<Call<'a>, Failure> {
        if self.reserved != [0; 3] {
            return Err(Failure::invalid("a call's reserved field is not zeros"));
        }
        let (version, ttl) =
            (self.version.into(), (self.ttl_ms > 0).then(|| Duration::from_millis(self.ttl_ms)));
        let start =
            || self.number.try_into().or(Err(Failure::invalid("a range's offset is negative")));
        let call = match self.operation {
            FARKV_GET => return Ok(Call::get(key)),
            FARKV_GET_INTO => return Ok(Call::get_into(key, buffer..buffer + 1)),
            FARKV_GET_RANGE_INTO => {
                return Ok(Call::get_range_into(key, start()?, buffer..buffer + 1));
            }
            FARKV_CONTAINS => Call::contains(key),
            FARKV_TOUCH => Call::touch(key),
            FARKV_METADATA => Call::metadata(key),
            FARKV_PUT => Call::put(key, value),
            FARKV_PUT_IF_ABSENT => Call::put_if_absent(key, value),
            FARKV_PUT_OR_TOUCH => Call::put_or_touch(key, value),
            FARKV_COMPARE_AND_SWAP => Call::compare_and_swap(key, version, value),
            FARKV_DELETE => Call::delete(key),
            FARKV_DELETE_VERSION => Call::delete_version(key, version),
            FARKV_INCREMENT => Call::increment(key, self.number),
            FARKV_INCREMENT_WITHIN => Call::increment_within(key, self.number, Duration::MAX),
            FARKV_EXPIRE => return Ok(Call::expire(key, Some(ttl.unwrap_or_default()))),
            FARKV_PERSIST => return Ok(Call::expire(key, None)),
            _ => {
                return Err(Failure::invalid(
                    "a call's operation is none of the FARKV_ operations",
                ));
            }
        };
        Ok(call.ttl(ttl))
    }

    /// Sets all that is out, but for `status` and `buffer`. Returns the status.
    pub(crate) fn take(
        &mut self,
        answer: Result<Reply<'_>, &Error>,
    ) -> Result<farkv_status, Failure> {
        self.length =
            if let Err(Error::BufferTooSmall { needed, .. }) = answer { *needed } else { 0 };
        let (status, version) = match answer? {
            Reply::Value { value, version } => self.found(value.len(), version),
            Reply::Filled { bytes, version } => self.found(bytes, version),
            Reply::Described(it) => {
                let millis =
                    |it: Duration| it.as_micros().div_ceil(1000).clamp(1, u64::MAX.into()) as u64;
                self.ttl_ms = it.ttl().map_or(0, millis);
                self.found(it.value_len(), it.version())
            }
            Reply::Counted { value, version } => {
                self.number = value;
                (FARKV_OK, Some(version))
            }
            Reply::Present(version) | Reply::Written(version) => (FARKV_OK, Some(version)),
            Reply::Missing => (FARKV_MISSING, None),
            Reply::Rejected { current } => (FARKV_REJECTED, current),
            _ => (FARKV_OK, None),
        };
        self.version = version.map_or(0, u64::from);
        Ok(status)
    }

    fn found<V>(&mut self, length: usize, version: V) -> (farkv_status, Option<V>) {
        self.length = length;
        (FARKV_OK, Some(version))
    }
}

/// Whether a buffer that a batch fills shares a byte with any other of the batch's memory.
pub fn have_overlap(calls: &[farkv_call]) -> bool {
    if !calls.iter().any(farkv_call::fills_buffer) {
        return false;
    }
    let span = |start: usize, bytes: usize| start..start.saturating_add(bytes);
    let mut spans: Vec<(Range<usize>, bool)> =
        vec![(span(calls.as_ptr().addr(), size_of_val(calls)), false)];
    for it in calls {
        spans.extend([
            (span(it.key.addr(), it.key_len), false),
            (span(it.value.addr(), it.value_len), false),
        ]);
        spans.extend(it.fills_buffer().then(|| (span(it.buffer.addr(), it.buffer_len), true)));
    }
    spans.retain(|it| !it.0.is_empty());
    spans.sort_unstable_by_key(|it| it.0.start);
    let (mut end, mut filled_end) = (0, 0);
    spans.into_iter().any(|(span, is_filled)| {
        let overlaps = span.start < if is_filled { end } else { filled_end };
        (end, filled_end) =
            (end.max(span.end), filled_end.max(if is_filled { span.end } else { 0 }));
        overlaps
    })
}
