//! Which user a session is, and the checks of its requests.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use super::{DEFAULT_USER, Denial, Rules, Selector, User};
use crate::spec::Flags;
use crate::{Command, Ctx, Engine, Error, Mode, Result, Session, Topic};

const WRONG_PASSWORD: Error =
    Error::new("WRONGPASS invalid username-password pair or user is disabled.");

/// A session without one is the server's own, and may do anything.
#[derive(Clone)]
pub(crate) struct Login {
    name: Box<str>,
    user: User,
    /// It gave a password, or needed none when it connected.
    authenticated: bool,
}

impl Session {
    /// Whether all but AUTH and a few other commands are refused.
    #[inline]
    pub fn needs_auth(&self) -> bool {
        self.mode.contains(Mode::UNAUTHENTICATED)
    }

    pub fn user_name(&self) -> &str {
        self.login.as_ref().map_or(DEFAULT_USER, |login| &login.name)
    }

    /// Whether the user may make this request, which has the command's arity. Nothing is recorded.
    #[inline]
    pub fn check(&self, command: &Command, request: &[&[u8]]) -> std::result::Result<(), Denial> {
        self.login.as_ref().map_or(Ok(()), |login| login.user.rules.check(command, request))
    }

    fn context(&self) -> &'static str {
        if self.in_transaction() { "multi" } else { "toplevel" }
    }
}

impl Denial {
    /// Only an explanation that is `detailed` repeats the key or channel.
    pub fn explain(
        self,
        user: &[u8],
        command: &Command,
        request: &[&[u8]],
        detailed: bool,
    ) -> Vec<u8> {
        let (reason, object) = self.subject(command, request);
        let verb = if self == Self::Command { "run" } else { "access" };
        if self != Self::Command && !detailed {
            return format!("No permissions to access a {reason}").into();
        }
        let middle = format!(" has no permissions to {verb} the '");
        [b"User ", user, middle.as_bytes(), object, b"' ", reason.as_bytes()].concat()
    }

    fn subject<'a>(self, command: &'a Command, request: &[&'a [u8]]) -> (&'static str, &'a [u8]) {
        match self {
            Self::Command => ("command", command.name.as_bytes()),
            Self::Key(index) => ("key", request[index]),
            Self::Channel(index) => ("channel", request[index]),
        }
    }
}

impl Engine {
    /// Makes the session the default user's. Every session that serves a client starts with this.
    pub fn log_in_as_default(&self, session: &mut Session) {
        if session.acl_generation == self.acl.generation.load(Acquire)
            && let Some(login) = session.login.as_mut().filter(|login| &*login.name == DEFAULT_USER)
        {
            login.authenticated = login.user.rules.is_open();
            return self.set_guards(&mut session.mode, login);
        }
        let user =
            self.acl.find(DEFAULT_USER.as_bytes()).expect("the default user is never deleted");
        let authenticated = user.rules.is_open();
        self.log_in(session, Login { name: DEFAULT_USER.into(), user, authenticated });
    }

    /// Makes the session this user's, or records the failure and leaves the session as it was.
    pub fn authenticate(&self, session: &mut Session, name: &[u8], password: &[u8]) -> Result {
        self.authenticate_by(session, "auth", name, password)
    }

    fn authenticate_by(
        &self,
        session: &mut Session,
        command: &str,
        name: &[u8],
        password: &[u8],
    ) -> Result {
        let user = self.acl.find(name);
        // An unknown name takes as long as a wrong password.
        let nobody = Rules::of(Selector::default(), false);
        let accepted = user.as_ref().map_or(&nobody, |user| &user.rules).accepts(password);
        let Some(user) = user.filter(|_| accepted) else {
            self.stats.local().denied_logins.add(1);
            self.record_denial(session, ["auth", session.context()], [command.as_bytes(), name]);
            return Err(WRONG_PASSWORD);
        };
        let name = String::from_utf8_lossy(name).into();
        self.log_in(session, Login { name, user, authenticated: true });
        Ok(())
    }

    /// Checks a request as dispatch does, for work that stands for it and does not go through there.
    pub fn authorize(&self, session: &Session, request: &[&[u8]]) -> Result {
        if !session.mode.intersects(Mode::GUARDED) {
            return Ok(());
        }
        let command = self.commands.find(request).ok_or_else(|| self.commands.unknown(request))?;
        self.authorize_in(session.context(), session, command, request)
    }

    fn authorize_in(
        &self,
        context: &'static str,
        session: &Session,
        command: &Command,
        request: &[&[u8]],
    ) -> Result {
        if session.needs_auth() && !command.spec.flags.contains(Flags::NO_AUTH) {
            return Err(Error::new("NOAUTH Authentication required."));
        }
        let Err(denial) = session.check(command, request) else { return Ok(()) };
        let (counters, user) = (self.stats.local(), session.user_name().as_bytes());
        let (counter, loss) = match denial {
            Denial::Command => (&counters.denied_commands, "execute the command or subcommand"),
            Denial::Key(_) => (&counters.denied_keys, "touch the specified keys"),
            Denial::Channel(_) => {
                (&counters.denied_channels, "access one of the channels used as arguments")
            }
        };
        counter.add(1);
        let (reason, object) = denial.subject(command, request);
        self.record_denial(session, [reason, context], [object, user]);
        Err(match context {
            "multi" if !session.in_transaction() => Error::from(format!(
                "NOPERM ACLs rules changed between the moment the transaction was accumulated and \
                 the EXEC call. This command is no longer allowed for the following reason: no \
                 permission to {loss}"
            )),
            "lua" => Error::join(&[
                b"ERR ACL failure in script: ",
                &denial.explain(user, command, request, false),
            ]),
            _ => Error::join(&[b"NOPERM ", &denial.explain(user, command, request, false)]),
        })
    }

    /// Takes up changes of the session's user. The session is `closing` if the user is gone, or
    /// may no longer hear a channel that it is subscribed to.
    #[inline]
    pub fn refresh_login(&self, session: &mut Session) {
        if session.acl_generation != self.acl.generation.load(Acquire) {
            self.reload_login(session);
        }
    }

    fn log_in(&self, session: &mut Session, login: Login) {
        str::clone_into(&login.name, &mut session.client.labels.lock().user);
        session.login = Some(Box::new(login));
        self.reload_login(session);
    }

    #[cold]
    fn reload_login(&self, session: &mut Session) {
        session.acl_generation = self.acl.generation.load(Acquire);
        let Some(login) = &mut session.login else { return };
        match self.acl.find(login.name.as_bytes()).filter(|user| user.created == login.user.created)
        {
            Some(user) if Arc::ptr_eq(&user.rules, &login.user.rules) => {}
            Some(user) => {
                let allows = |topic| {
                    let names = session.client.subscribed_to(topic);
                    names.iter().all(|name| user.rules.allows_channel(topic, name))
                };
                session.closing |= !Topic::ALL.into_iter().all(allows);
                login.user = user;
            }
            None => {
                login.user.rules = Arc::new(Rules::of(Selector::default(), false));
                session.closing = true;
            }
        }
        self.set_guards(&mut session.mode, login);
    }

    fn set_guards(&self, mode: &mut Mode, login: &Login) {
        mode.set(Mode::RESTRICTED, !login.user.rules.is_unrestricted());
        mode.set(Mode::UNAUTHENTICATED, !login.authenticated && self.acl.needs_password());
    }
}

impl Ctx<'_> {
    /// As [`Engine::authenticate`], for the running command.
    pub fn authenticate(&mut self, name: &[u8], password: &[u8]) -> Result {
        self.publish_status();
        self.engine.authenticate_by(self.session, &self.command().name, name, password)
    }

    /// Whether the running command, whose request this is, may read keys that it does not name.
    pub fn reads_any_key(&self, request: &[&[u8]]) -> bool {
        let login = self.session.login.as_ref();
        login.is_none_or(|login| login.user.rules.reads_any_key(self.command(), request))
    }

    #[inline(never)]
    pub(crate) fn authorize(&mut self, command: &Command, request: &[&[u8]]) -> Result {
        if !self.session.needs_auth() && self.session.check(command, request).is_ok() {
            return Ok(());
        }
        let context = match self.depth {
            0 => self.session.context(),
            1 if self.in_exec => "multi",
            _ => "lua",
        };
        self.publish_status_of(command);
        self.engine.authorize_in(context, self.session, command, request)
    }
}
