//! A protection domain: the queue pairs in it may use the memory registered in it.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use rdma_sys::ibv_pd;

use super::{Context, Error, Handle, destroyed};

/// A protection domain.
#[derive(Debug)]
pub struct Domain {
    pub(super) handle: Handle<ibv_pd>,
    pub(super) context: Arc<Context>,
    pub(super) has_stray_pair: AtomicBool,
    pub(super) has_stray_key: AtomicBool,
}

impl Domain {
    /// Makes an empty domain.
    pub fn new(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        // SAFETY: the context is open.
        let domain = unsafe { (context.library.ibv_alloc_pd)(context.handle.raw()) };
        let handle = Handle::new("ibv_alloc_pd", domain)?;
        let (has_stray_pair, has_stray_key) = Default::default();
        Ok(Arc::new(Self { handle, context, has_stray_pair, has_stray_key }))
    }

    /// Whether one of its queue pairs could not be destroyed, and so may still serve its peer.
    pub fn has_stray_pair(&self) -> bool {
        self.has_stray_pair.load(SeqCst)
    }

    /// Whether some of its memory could not be deregistered.
    pub fn has_stray_key(&self) -> bool {
        self.has_stray_key.load(SeqCst)
    }

    /// Its device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every child holds this, so none is left.
        let code = unsafe { (self.context.library.ibv_dealloc_pd)(self.handle.raw()) };
        destroyed("ibv_dealloc_pd", code);
    }
}
