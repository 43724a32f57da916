//! A protection domain: the queue pairs in it may use the memory registered in it.

use std::sync::Arc;

use rdma_sys::ibv_pd;

use super::{Context, Error, Handle, destroyed};

/// A protection domain.
#[derive(Debug)]
pub struct Domain {
    pub(super) handle: Handle<ibv_pd>,
    pub(super) context: Arc<Context>,
}

impl Domain {
    /// Makes an empty domain.
    pub fn new(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        // SAFETY: the context is open.
        let domain = unsafe { (context.library.ibv_alloc_pd)(context.handle.raw()) };
        Ok(Arc::new(Self { handle: Handle::new("ibv_alloc_pd", domain)?, context }))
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
