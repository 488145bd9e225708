//! The clients that receive a channel's messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::client::Mailbox;
use crate::{Client, Seen};

/// Copying one is cheap, so a message keeps the audience that it was published to.
#[derive(Clone, Default)]
pub(super) struct Audience(Arc<Vec<Member>>);

#[derive(Clone)]
struct Member {
    client: Arc<Client>,
    /// Read under the client's mailbox lock, so no copy of the audience posts to one that has left.
    present: Arc<AtomicBool>,
}

impl Audience {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn clients(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.0.iter().map(|member| &member.client)
    }

    pub fn add(&mut self, client: &Arc<Client>) {
        if let Err(index) = self.find(client) {
            let member = Member { client: client.clone(), present: Arc::new(true.into()) };
            Arc::make_mut(&mut self.0).insert(index, member);
        }
    }

    pub fn remove(&mut self, client: &Client) {
        if let Ok(index) = self.find(client) {
            Arc::make_mut(&mut self.0).remove(index).present.store(false, Relaxed);
        }
    }

    pub fn post(&self, seen: Seen, write: impl Fn(&mut Mailbox)) {
        for Member { client, present } in &*self.0 {
            client.post(seen, |mailbox| {
                if present.load(Relaxed) {
                    write(mailbox);
                }
            });
        }
    }

    fn find(&self, client: &Client) -> Result<usize, usize> {
        self.0.binary_search_by_key(&client.id, |member| member.client.id)
    }
}
