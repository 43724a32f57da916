//! Counts the keys that are present before the first that is not.

use kv_client::{Call, Client, Error, Replies, Reply};

use crate::call::Key;

/// As many calls as one round trip carries.
const WINDOW: usize = 64;

pub struct Prefix {
    pub keys: Vec<Key>,
    pub touches: bool,
}

impl Prefix {
    pub fn calls(&self) -> Vec<Call<'_>> {
        let call = if self.touches { Call::touch } else { Call::contains };
        self.keys.iter().map(|it| call(&it.0)).collect()
    }

    pub fn count(&self, client: &Client) -> Result<usize, Error> {
        let (mut count, mut replies) = (0, Replies::default());
        for window in self.calls().chunks(WINDOW) {
            client.batch(window, &mut replies);
            for reply in replies.iter() {
                if reply.map_err(Error::clone)? == Reply::Missing {
                    return Ok(count);
                }
                count += 1;
            }
        }
        Ok(count)
    }
}
