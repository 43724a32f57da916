//! Joins the driver to the store that `--db` names.

use std::sync::atomic::AtomicBool;

use anyhow::Result;

#[cfg(feature = "peers")]
use crate::store::peers;
use crate::{
    Arguments, Plan, Report,
    config::Db,
    drive,
    store::{Store, farkv, null},
    warn,
};

/// An open store, as a function that carries out a plan on it.
pub(crate) type Opened = Box<dyn Fn(&Plan, &AtomicBool) -> Result<Report>>;

/// Opens the store that the flags name, with room for `plan`.
pub(crate) fn open(arguments: &Arguments, plan: &Plan) -> Result<Opened> {
    fn opened(store: impl Store + 'static) -> Opened {
        Box::new(move |plan, stop| drive(&store, plan, stop))
    }
    let options = &arguments.store;
    warn(options.unused_by(arguments.db()));
    Ok(match arguments.db() {
        Db::Farkv => opened(farkv::FarKv::open(options, plan)?),
        Db::Null => opened(null::Null::new(plan)),
        #[cfg(feature = "peers")]
        Db::Floor => opened(peers::Floor::new(options, plan)?),
        #[cfg(feature = "peers")]
        Db::Dashmap => opened(peers::Dash::new(plan)),
        #[cfg(feature = "peers")]
        Db::Papaya => opened(peers::Papaya::new(plan)),
        #[cfg(feature = "peers")]
        Db::Lmdb => opened(peers::Lmdb::new(plan)?),
        #[cfg(feature = "peers")]
        Db::Valkey => opened(peers::Valkey::new(options)?),
        #[cfg(feature = "peers")]
        Db::Memcached => opened(peers::Memcached::new(options)?),
    })
}
