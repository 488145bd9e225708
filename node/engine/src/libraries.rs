//! Function libraries, which are saved and loaded with the keys.

use std::sync::Arc;

use crate::Engine;

/// The scripting crate provides one to the engine, as an `Arc<dyn Libraries>`.
pub trait Libraries: Send + Sync {
    /// The source of each library. It is called at a snapshot's barrier.
    fn sources(&self) -> Vec<Vec<u8>>;
    /// Replaces all the libraries, or says why one does not load.
    fn replace(&self, sources: &[Vec<u8>]) -> Result<(), String>;
}

impl Engine {
    pub fn libraries(&self) -> Option<&dyn Libraries> {
        self.try_service::<Arc<dyn Libraries>>().map(Arc::as_ref)
    }
}
