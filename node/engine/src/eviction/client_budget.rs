//! How much memory clients may use under `maxmemory-clients auto`.

use super::MemorySettings;
use crate::{Engine, memory};

/// Clients of a full cache may use `maxmemory` divided by this, beyond `maxmemory`.
const ALLOWANCE_DIVISOR: usize = 8;
const MIN_ALLOWANCE_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug)]
pub struct ClientBudget {
    /// What clients may use together however full the cache is.
    pub allowance_bytes: usize,
    /// The allowance plus half of what the data leaves free under `maxmemory`. The other half is
    /// for copying a buffer when it grows.
    pub limit_bytes: usize,
    /// The part of the borrowed values that counts as clients' memory: what is over `maxmemory`
    /// and is in no client's buffer.
    pub retained_bytes: usize,
    /// What the buffers of one client at a time may use beyond `limit_bytes`.
    pub exempt_bytes: usize,
}

impl Engine {
    /// Returns `None` if clients' memory counts towards `maxmemory`, or if there is no such limit.
    #[inline]
    pub fn get_client_budget(&self) -> Option<ClientBudget> {
        self.clients.account.is_enabled().then(|| self.compute_client_budget())
    }

    fn compute_client_budget(&self) -> ClientBudget {
        let maxmemory = self.settings.load().memory.limit_bytes;
        let total = self.clients.account.get_total();
        let client_bytes = total.allocated_bytes + self.pushes.tracking.estimate_table_bytes();
        let data_bytes = memory::used_bytes().saturating_sub(client_bytes);
        let allowance_bytes = (maxmemory / ALLOWANCE_DIVISOR).max(MIN_ALLOWANCE_BYTES);
        ClientBudget {
            allowance_bytes,
            limit_bytes: allowance_bytes + maxmemory.saturating_sub(data_bytes) / 2,
            retained_bytes: data_bytes.saturating_sub(maxmemory).min(total.borrowed_bytes),
            exempt_bytes: maxmemory,
        }
    }

    /// The clients' memory for which no keys are evicted.
    pub(super) fn get_uncounted_client_bytes(&self) -> usize {
        let account = &self.clients.account;
        if !account.is_enabled() {
            return 0;
        }
        let total = account.get_total();
        total.allocated_bytes + total.borrowed_bytes + self.pushes.tracking.estimate_table_bytes()
    }

    pub(super) fn configure_client_account(&self, settings: &MemorySettings) {
        let is_enabled = settings.limit_bytes != 0 && settings.excludes_clients;
        if !self.clients.account.set_enabled(is_enabled) && is_enabled {
            // An idle connection updates its charge only when it is woken.
            self.clients.all().iter().for_each(|client| client.ring());
        }
    }
}
