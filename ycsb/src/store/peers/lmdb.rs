//! LMDB through heed, with one transaction for each batch.

use anyhow::{Context, Result, bail};
use heed::{Database, Env, types::Bytes};

use super::{Answers, NO_VERSIONS, Peer, mapped::private_lmdb};
use crate::{
    Plan,
    store::{Call, Session, Store, farkv::node_size},
};

/// The driver's most threads.
const READERS: u32 = 4096;

pub struct Lmdb {
    env: Env,
    database: Database<Bytes, Bytes>,
}

impl Lmdb {
    pub fn new(plan: &Plan) -> Result<Self> {
        // Only the pages that it touches take memory.
        let bytes = node_size(plan).as_u64().saturating_mul(8).try_into()?;
        let env = private_lmdb(bytes, READERS).context("cannot open LMDB")?;
        let mut transaction = env.write_txn()?;
        let database = env.create_database(&mut transaction, None)?;
        transaction.commit()?;
        Ok(Self { env, database })
    }
}

impl Store for Lmdb {
    const NAME: &str = "lmdb";

    fn session(&self) -> Result<impl Session> {
        super::session(self)
    }
}

impl Peer for &Lmdb {
    #[inline]
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        let Lmdb { env, database } = self;
        if calls.clone().all(|call| matches!(call, Call::Get(_))) {
            let transaction = env.read_txn()?;
            for call in calls {
                if let Call::Get(key) = call {
                    answers.read(database.get(&transaction, key)?);
                }
            }
            return Ok(());
        }
        let mut transaction = env.write_txn()?;
        for call in calls {
            match call {
                Call::Get(key) => answers.read(database.get(&transaction, key)?),
                Call::Put(key, value) => {
                    database.put(&mut transaction, key, value)?;
                    answers.written();
                }
                Call::CompareAndSwap(..) => bail!(NO_VERSIONS),
            }
        }
        Ok(transaction.commit()?)
    }
}
