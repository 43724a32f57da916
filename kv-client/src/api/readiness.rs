//! Probes for a supervisor: whether a node is alive, and waiting until a store is ready.

use std::{thread, time::Duration};

use fabric::{Deadline, control::hail};

use crate::{Client, Error, Options, runtime::reach};

const PAUSE: Duration = Duration::from_millis(50);
/// An attempt that had only the last moment of the wait would time out, and hide the real cause.
const LEAST_ATTEMPT: Duration = Duration::from_secs(1);

impl Client {
    /// Fails unless the node at this address answers, whether or not it is
    /// [ready](Client::check_ready). It needs no token.
    pub fn check_alive(address: impl ToString, options: &Options) -> Result<(), Error> {
        let address = address.to_string();
        #[cfg(feature = "cluster")]
        if membership::Location::parse(&address).is_some() {
            return Err(Error::Setting(
                "only a node can be asked whether it is alive; name one".into(),
            ));
        }
        reach(&address, options, &mut Deadline::after(options.timeout), hail).map(drop)
    }

    /// Repeats [`Client::check_ready`] until it succeeds or `limit` has passed, and then gives its
    /// last error. The node need not be listening yet. An error that waiting cannot mend, which is any
    /// but [`Error::NotApplied`], comes at once. The last attempt may overrun the limit by a second.
    pub fn wait_until_ready(
        address: impl ToString,
        options: &Options,
        limit: Duration,
    ) -> Result<(), Error> {
        let (address, mut deadline) = (address.to_string(), Deadline::after(limit));
        loop {
            let left = deadline.remaining().unwrap_or_default().max(LEAST_ATTEMPT);
            let options = options.clone().timeout(options.timeout.min(left));
            match (Self::check_ready(&address, &options), deadline.remaining()) {
                (Err(Error::NotApplied(_)), Some(left)) => thread::sleep(PAUSE.min(left)),
                (result, _) => return result,
            }
        }
    }
}
