//! Why a call failed, and whether it may have changed anything.

use std::fmt::Display;

/// A failed call. Only [`Error::MaybeApplied`] can have changed the store.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The node could not be reached, the deadline passed, or the call was
    /// [interrupted](crate::interruptible). It is safe to try again.
    #[error("not applied: {0}")]
    NotApplied(Box<str>),
    /// The lane failed with the write in flight. It is never sent twice. Read the key to learn
    /// what became of it: once a later call on the key has succeeded, through this client or any
    /// clone of it, the write has taken effect or never will.
    #[error("the write may have been applied: {0}")]
    MaybeApplied(Box<str>),
    /// Every node of a cluster that has the key is down, or the client
    /// [fails fast](crate::Options::fail_fast) and a node that the call needs is. Nothing has changed.
    #[error("unavailable: {0}")]
    Unavailable(Box<str>),
    /// There is no memory for the write, and cleaning would free too little.
    #[error("the store is full; delete some keys, or start the node with a larger --size")]
    Full,
    /// The key has no bytes.
    #[error("a key cannot be empty")]
    EmptyKey,
    /// The key is longer than 4,096 bytes.
    #[error("the key is too large: {bytes} bytes, and the limit is {limit}")]
    KeyTooLarge {
        /// Its length.
        bytes: usize,
        /// The longest allowed.
        limit: usize,
    },
    /// The value is longer than 512 MiB, or than about three quarters of the store.
    #[error(
        "the value is too large: {bytes} bytes, and with this key and node the limit is {limit}"
    )]
    ValueTooLarge {
        /// Its length.
        bytes: usize,
        /// The longest allowed with this key.
        limit: usize,
    },
    /// The value is longer than the buffers that were given for it.
    #[error("the value has {needed} bytes, and the buffers for it hold {capacity}")]
    BufferTooSmall {
        /// Its length.
        needed: usize,
        /// Theirs together.
        capacity: usize,
    },
    /// What is stored fails its checks.
    #[error("corrupt: {0}")]
    Corrupt(Box<str>),
    /// The node did not take this client's token, this client did not take the node's certificate,
    /// or the call is a write and the token only allows reading.
    #[error("denied: {0}")]
    Denied(Box<str>),
    /// An option, or a file or variable that stands for one, cannot be used.
    #[error("{0}")]
    Setting(Box<str>),
    /// The node speaks no version of the protocol that this build does, or is no node.
    #[error("incompatible version: {0}")]
    Incompatible(Box<str>),
    /// An increment found a value that is not a decimal integer of 64 bits.
    #[error("the value is not a decimal integer of at most 64 bits")]
    NotANumber,
    /// An increment would leave the range of `i64`.
    #[error("the sum does not fit in a 64-bit integer")]
    Overflow,
    /// This process is the child of a fork, and the client is its parent's. Nothing was sent.
    #[error("this client was made before the process forked, and is the parent's; connect again")]
    Inherited,
}

impl Error {
    /// Whether the call may have changed the store.
    pub fn may_have_been_applied(&self) -> bool {
        matches!(self, Self::MaybeApplied(_))
    }

    #[cold]
    pub(crate) fn read_only() -> Self {
        let why = "this client's token only allows reading, or it has connected to one node of a \
                   cluster instead of the cluster's etcd:// address";
        Self::Denied(why.into())
    }

    #[cold]
    pub(crate) fn no_memory_in_time() -> Self {
        Self::not_applied(
            "the node is short of memory, and neither cleaning nor other clients freed any by the deadline",
        )
    }

    pub(crate) fn behind_other_lane() -> Self {
        Self::not_applied(
            "the client is suspended, and another of its threads is stalled in a call",
        )
    }

    #[cold]
    pub(crate) fn contended() -> Self {
        Self::not_applied("other writers of the key came first until the deadline")
    }

    #[cold]
    pub(crate) fn corrupt(what: impl Display) -> Self {
        Self::Corrupt(what.to_string().into())
    }

    #[cold]
    pub(crate) fn bad_record(address: layouts::Address) -> Self {
        Self::corrupt(format_args!(
            "the record at {address} fails its checksum; put or delete the key to replace it"
        ))
    }

    #[cold]
    pub(crate) fn interrupted() -> Self {
        Self::NotApplied("the call was interrupted".into())
    }

    #[cold]
    pub(crate) fn not_applied(why: impl Display) -> Self {
        // To the code that waited, an interruption looks like a deadline, and it blames the node.
        if fabric::interrupt::has_happened() {
            return Self::interrupted();
        }
        Self::NotApplied(why.to_string().into())
    }
}

#[cfg(feature = "cluster")]
impl From<membership::Error> for Error {
    fn from(error: membership::Error) -> Self {
        let why = error.to_string().into();
        match error {
            membership::Error::Setting(_) => Self::Setting(why),
            membership::Error::Denied(_) => Self::Denied(why),
            membership::Error::Incompatible(_) => Self::Incompatible(why),
            _ => Self::NotApplied(why),
        }
    }
}
