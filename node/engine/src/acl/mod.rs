//! Users, and what each may do.
//!
//! A session keeps its own copy of its user's rules. Every change of a user raises one number,
//! which a batch compares with its session's before it runs anything.

mod denials;
mod login;
mod rules;
mod selector;
mod text;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use denials::{DenialRecord, Denials};
use keelkv_wire::Reply;
pub(crate) use login::Login;
use parking_lot::RwLock;
pub use rules::{RuleError, Rules};
pub use selector::{Denial, Selector};
pub use text::{Users, check_name, group_selectors};

use crate::Engine;

/// The user that every connection starts as.
pub const DEFAULT_USER: &str = "default";

pub struct Acl {
    users: RwLock<BTreeMap<String, User>>,
    /// Rises with each change of a user. It is never 0.
    generation: AtomicU64,
    needs_password: AtomicBool,
    pub denials: Denials,
}

#[derive(Clone)]
struct User {
    /// Tells the user from a deleted one of the same name.
    created: u64,
    rules: Arc<Rules>,
}

impl Default for Acl {
    fn default() -> Self {
        let user = User { created: 0, rules: Arc::new(Rules::unrestricted()) };
        Self {
            users: RwLock::new([(DEFAULT_USER.into(), user)].into()),
            generation: AtomicU64::new(1),
            needs_password: AtomicBool::new(false),
            denials: Denials::default(),
        }
    }
}

impl Acl {
    /// Whether a new connection has to authenticate.
    pub fn needs_password(&self) -> bool {
        self.needs_password.load(Acquire)
    }

    pub fn user(&self, name: &[u8]) -> Option<Arc<Rules>> {
        self.find(name).map(|user| user.rules)
    }

    pub fn write_names(&self, reply: &mut Reply) {
        reply.bulks(self.users.read().keys());
    }

    pub fn write_lines(&self, reply: &mut Reply) {
        reply.bulks(self.users.read().iter().map(|(name, user)| user.rules.line(name)));
    }

    pub fn users(&self) -> Users {
        Users(
            self.users
                .read()
                .iter()
                .map(|(name, user)| (name.clone(), user.rules.clone()))
                .collect(),
        )
    }

    fn find(&self, name: &[u8]) -> Option<User> {
        self.users.read().get(str::from_utf8(name).ok()?).cloned()
    }

    fn change_users<T>(&self, change: impl FnOnce(&mut BTreeMap<String, User>, u64) -> T) -> T {
        let mut users = self.users.write();
        let generation = self.generation.load(Acquire) + 1;
        let result = change(&mut users, generation);
        self.needs_password.store(!users[DEFAULT_USER].rules.is_open(), Release);
        self.generation.store(generation, Release);
        result
    }
}

impl Engine {
    /// Applies all of `words` to a user, or none. A new user starts without permissions.
    pub fn set_user(&self, name: &str, words: &[Vec<u8>]) -> Result<(), RuleError> {
        let existed = self.acl.change_users(|users, generation| {
            let (created, rules) = match users.get(name) {
                Some(user) => (user.created, Rules::clone(&user.rules)),
                None => (generation, Rules::new(self)),
            };
            let rules = Arc::new(rules.changed_by(words, self)?);
            Ok(users.insert(name.into(), User { created, rules }).is_some())
        })?;
        if existed {
            self.review_logins();
        }
        Ok(())
    }

    /// Makes this the default user's only password. With an empty one, it needs none.
    pub fn require_password(&self, password: &str) {
        self.change_users(|users, _| {
            let rules = &mut users.get_mut(DEFAULT_USER).expect("it is never deleted").rules;
            *rules = Arc::new(Rules::clone(rules).with_only_password(password));
        });
    }

    /// Says whether there was such a user. Its clients are disconnected.
    pub fn delete_user(&self, name: &str) -> bool {
        name != DEFAULT_USER && self.change_users(|users, _| users.remove(name).is_some())
    }

    /// Clients keep their user if it is among the new ones. So does `default`, in any case.
    pub fn replace_users(&self, Users(new): Users) {
        self.change_users(|users, generation| {
            users.retain(|name, _| name == DEFAULT_USER || new.contains_key(name));
            for (name, rules) in new {
                let created = users.get(&name).map_or(generation, |user| user.created);
                users.insert(name, User { created, rules });
            }
        });
    }

    fn change_users<T>(&self, change: impl FnOnce(&mut BTreeMap<String, User>, u64) -> T) -> T {
        let result = self.acl.change_users(change);
        self.review_logins();
        result
    }

    /// Each client looks at its own user, and ends if that is gone or has lost a subscribed channel.
    fn review_logins(&self) {
        self.clients.all().iter().for_each(|client| client.ring());
    }
}
