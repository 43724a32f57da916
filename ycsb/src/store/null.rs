//! A store that keeps nothing, so that a run on it times the driver alone.

use std::hint::black_box;

use anyhow::Result;

use super::{Call, Reply, Session, Store};
use crate::{Plan, workload::Value};

/// Accepts every write, and answers every read with one record of the workload's shape.
#[derive(Clone)]
pub struct Null {
    record: Vec<u8>,
    is_read: Vec<bool>,
}

impl Null {
    pub fn new(plan: &Plan) -> Self {
        let (records, mut value) = (&plan.workload.records, Value::default());
        records.build(&mut value, b"", &mut fastrand::Rng::with_seed(0));
        Self { record: records.bytes(&value).to_vec(), is_read: vec![false; plan.pipeline] }
    }
}

impl Store for Null {
    const NAME: &str = "null";

    fn session(&self) -> Result<impl Session> {
        Ok(self.clone())
    }
}

impl Session for Null {
    #[inline]
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone) {
        self.is_read.clear();
        // The compiler must not skip making keys and values that nothing reads.
        self.is_read.extend(calls.map(|call| {
            let (Call::Get(bytes) | Call::Put(_, bytes) | Call::CompareAndSwap(_, _, bytes)) = call;
            black_box(bytes.as_ptr());
            matches!(call, Call::Get(_))
        }));
    }

    #[inline]
    fn reply(&self, index: usize) -> Reply<'_> {
        if self.is_read[index] { Reply::Value(&self.record, 0) } else { Reply::Written }
    }
}
