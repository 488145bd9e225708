//! A sandboxed Lua state, with the scripts or libraries that it has compiled.

use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use keelkv_engine::{Ctx, Error, Result};
use keelkv_wire::{Protocol, Reply, SlotId};

use crate::convert::{Encoder, is_counted_error};
use crate::flags::code_of;
use crate::host::{Host, Job};
use crate::library::{Function, Library};
use crate::run::{Invocation, Run};
use crate::scripts::{Digest, Script};
use crate::slow::{Kind, SlowScripts};
use crate::stdlib;
use crate::vm::{Index, Lua, Raise, Type, Vm};

// What stays at the bottom of the stack.
const GLOBALS: Index = 1;
const LOADING_GLOBALS: Index = 2;
const ERROR_HANDLER: Index = 3;
const KEYS_NAME: Index = 4;
const ARGV_NAME: Index = 5;
const RESIDENTS: Index = 5;

/// For a library that has been accepted before, here or by a primary.
pub const PATIENT_LOAD: Duration = Duration::from_secs(60);
/// An idle interpreter keeps no more garbage than this, beyond as much as it has live data.
const MAX_GARBAGE_BYTES: usize = 4 << 20;
const MAX_KEPT_SCRATCH_BYTES: usize = 64 << 10;

const OUT_OF_MEMORY: Error =
    Error::new("ERR not enough memory: the script needs more than lua-memory-limit");

/// A function's place in Lua's registry.
pub type Callback = i32;

pub struct Interpreter {
    pub machine: Machine,
    pub compiled: Compiled,
}

pub struct Machine {
    vm: Vm,
    scratch: Reply,
    live_bytes: usize,
    /// It was stopped in the middle of a job, and has to be replaced.
    pub is_spent: bool,
}

#[derive(Default)]
pub struct Compiled {
    scripts: HashMap<Digest, (Arc<Script>, Callback)>,
    /// With this many scripts, it is time to drop those that have left the cache.
    sweep_at: usize,
    /// By address, which the weak pointer keeps from being used again.
    libraries: HashMap<usize, (Weak<Library>, Vec<Callback>)>,
}

impl Compiled {
    #[inline]
    pub fn script(&self, digest: &Digest) -> Option<(&Script, Callback)> {
        let (script, callback) = self.scripts.get(digest)?;
        (!script.is_forgotten()).then_some((script, *callback))
    }
}

impl Interpreter {
    pub fn new(kind: Kind) -> Self {
        let vm = Vm::new();
        let lua = vm.lua();
        stdlib::install(lua, kind);
        lua.push_native(note_position, 0);
        lua.push_bytes("KEYS");
        lua.push_bytes("ARGV");
        assert_eq!(lua.top(), RESIDENTS);
        let machine = Machine { vm, scratch: Reply::default(), live_bytes: 0, is_spent: false };
        Self { machine, compiled: Compiled::default() }
    }

    /// Compiles a script. If that works, `share` gives the form in which all workers have it.
    pub fn compile<S: std::borrow::Borrow<Script>>(
        &mut self,
        script: S,
        memory_limit: usize,
        share: impl FnOnce(S) -> Arc<Script>,
    ) -> Result<(Arc<Script>, Callback)> {
        let Self { machine, compiled } = self;
        if compiled.scripts.len() >= compiled.sweep_at {
            let forgotten = compiled.scripts.extract_if(|_, (script, _)| script.is_forgotten());
            forgotten.for_each(|(_, (_, callback))| machine.vm.lua().release(callback));
            compiled.sweep_at = compiled.scripts.len() * 5 / 4 + 16;
        }
        let callback = machine.vm.enter(&mut Host::new(Job::Compile, memory_limit), |lua| {
            let lead = b"ERR Error compiling script (new function): ";
            compile(lua, &script.borrow().source, b"@user_script", lead).map(|()| lua.keep())
        })?;
        let script = share(script);
        if let Some((_, old)) = compiled.scripts.insert(script.digest, (script.clone(), callback)) {
            machine.vm.lua().release(old);
        }
        Ok((script, callback))
    }

    /// Runs a library's code, which registers its functions.
    pub fn load(
        &mut self,
        name: Vec<u8>,
        source: &[u8],
        timeout: Duration,
        memory_limit: usize,
    ) -> Result<Arc<Library>> {
        let vm = &self.machine.vm;
        let deleted =
            self.compiled.libraries.extract_if(|_, (library, _)| library.strong_count() == 0);
        deleted.flat_map(|(_, (_, callbacks))| callbacks).for_each(|old| vm.lua().release(old));
        let mut host = Host::new(Job::Load { timeout, functions: Vec::new() }, memory_limit);
        let mut failure = None;
        let result = vm.enter(&mut host, |lua| {
            compile(lua, source, b"@user_function", b"ERR Error compiling function: ")?;
            stdlib::switch_globals(lua, LOADING_GLOBALS);
            failure = lua.call(0, Some(0), 0).err();
            let reason = failure.map(|raise| describe(lua, raise));
            lua.set_top(RESIDENTS);
            stdlib::switch_globals(lua, GLOBALS);
            reason.map_or(Ok(()), |reason| {
                Err(Error::join(&[b"ERR Error registering functions: ", reason.text()]))
            })
        });
        let Job::Load { functions, .. } = host.job else {
            unreachable!("the job is as it was made")
        };
        let (functions, callbacks): (Vec<_>, _) = functions.into_iter().unzip();
        let library = Arc::new(Library { name, source: source.into(), functions });
        self.compiled.libraries.insert(address(&library), (Arc::downgrade(&library), callbacks));
        self.machine.tidy(failure, false);
        result?;
        if library.functions.is_empty() {
            return Err(Error::new("ERR No functions registered"));
        }
        Ok(library)
    }

    /// Loads the function's library first, if this interpreter has not yet.
    #[inline]
    pub fn callback(&mut self, function: &Function, memory_limit: usize) -> Result<Callback> {
        let library = &function.library;
        if let Some((_, callbacks)) = self.compiled.libraries.get(&address(library)) {
            return Ok(callbacks[function.index]);
        }
        let again = self.load(library.name.clone(), &library.source, PATIENT_LOAD, memory_limit)?;
        // A library that registers from a table may do so in another order each time.
        let (_, loaded) = &self.compiled.libraries[&address(&again)];
        let callback_of = |name: &Vec<u8>| {
            again.functions.iter().position(|other| other.name == *name).map(|index| loaded[index])
        };
        let callbacks: Option<Vec<_>> =
            library.functions.iter().map(|function| callback_of(&function.name)).collect();
        let callbacks = callbacks.ok_or(Error::new(
            "ERR The library registers other functions each time that it is loaded",
        ))?;
        let callback = callbacks[function.index];
        self.compiled.libraries.remove(&address(&again));
        self.compiled.libraries.insert(address(library), (Arc::downgrade(library), callbacks));
        Ok(callback)
    }
}

impl Machine {
    pub fn used_bytes(&self) -> usize {
        self.vm.used_bytes()
    }

    /// Runs a script that has been admitted, and writes its reply.
    #[inline]
    pub fn run(
        &mut self,
        cx: &mut Ctx<'_>,
        callback: Callback,
        invocation: &Invocation<'_>,
        slow_scripts: &SlowScripts,
        slot: Option<SlotId>,
    ) -> Result {
        let (memory_limit, mut failure) = (cx.db.settings().lua_memory_limit, None);
        self.scratch.protocol = Protocol::Resp2;
        let run = Run::new(cx, &mut self.scratch, invocation, slow_scripts, slot);
        let mut host = Host::new(Job::Run(run), memory_limit);
        let result = self.vm.enter(&mut host, |lua| {
            let result = start(lua, callback, invocation).and_then(|()| reply(lua));
            let result = result.unwrap_or_else(|raise| {
                failure = Some(raise);
                Err(report(lua, raise, invocation.name))
            });
            lua.set_top(RESIDENTS);
            result
        });
        let failure = if host.halt.is_some() { Some(Raise::Halt) } else { failure };
        let touched_collector = host.touched_collector;
        drop(host);
        self.tidy(failure, touched_collector);
        result
    }

    #[inline]
    fn tidy(&mut self, failure: Option<Raise>, touched_collector: bool) {
        if matches!(failure, Some(Raise::Halt | Raise::Memory)) {
            self.is_spent = true;
        } else if touched_collector || self.used_bytes() > 2 * self.live_bytes + MAX_GARBAGE_BYTES {
            self.collect();
        }
        if self.scratch.bytes.capacity() > MAX_KEPT_SCRATCH_BYTES {
            self.scratch = Reply::default();
        }
    }

    #[cold]
    fn collect(&mut self) {
        let lua = self.vm.lua();
        for name in [KEYS_NAME, ARGV_NAME] {
            lua.push_copy(name);
            lua.push_nil();
            lua.set(GLOBALS);
        }
        self.vm.collect();
        self.live_bytes = self.used_bytes();
    }
}

fn address(library: &Arc<Library>) -> usize {
    Arc::as_ptr(library).addr()
}

fn compile(lua: Lua<'_>, source: &[u8], name: &[u8], lead: &[u8]) -> Result {
    lua.compile(code_of(source), name).map_err(|_| {
        let error = Error::join(&[lead, lua.bytes(-1).unwrap_or_default()]);
        lua.pop(1);
        error
    })
}

/// Leaves the script's result on the stack.
#[inline]
fn start(lua: Lua<'_>, callback: Callback, invocation: &Invocation<'_>) -> crate::vm::Outcome {
    lua.push_kept(callback);
    for (name, values) in [(KEYS_NAME, invocation.keys), (ARGV_NAME, invocation.arguments)] {
        if invocation.kind == Kind::Script {
            lua.push_copy(name);
            lua.push_list(values);
            lua.set(GLOBALS);
        } else {
            lua.push_list(values);
        }
    }
    lua.call(if invocation.kind == Kind::Script { 0 } else { 2 }, Some(1), ERROR_HANDLER)
}

/// Writes the result on top of the stack. If that is an error, it is the command's.
#[inline]
fn reply(lua: Lua<'_>) -> crate::vm::Outcome<Result> {
    if lua.kind(-1) == Type::Table {
        if lua.push_field(-1, "err") == Type::String {
            let error = Error::join(&[lua.bytes(-1).unwrap_or_default()]);
            lua.pop(1);
            count_once(lua);
            return Ok(Err(error));
        }
        lua.pop(1);
    }
    let (mut reply, has_booleans) = lua.host(|host| {
        // A killed script may get this far by returning straight from what caught its end.
        let is_halted = host.halt.is_some();
        let run = host.run();
        if is_halted {
            Err(Raise::Halt)
        } else {
            Ok((std::mem::take(run.cx.reply), run.scratch.is_resp3()))
        }
    })?;
    let start = reply.bytes.len();
    let mut encoder = Encoder { lua, reply: &mut reply, start, has_booleans, errors: Vec::new() };
    let (written, errors) = (encoder.value(0), encoder.errors);
    lua.host(|host| {
        let cx = &mut *host.run().cx;
        errors.iter().for_each(|error| cx.engine.stats.count_error(error.text()));
        *cx.reply = reply;
    });
    written.map(Ok)
}

/// If the script ends with a command's error, only the script's reply is counted.
fn count_once(lua: Lua<'_>) {
    if is_counted_error(lua) {
        lua.host(|host| host.run().uncounted = None);
    }
}

fn note_position(lua: Lua<'_>) -> crate::vm::Outcome<i32> {
    let position = lua.position(1);
    lua.host(|host| host.position = position);
    Ok(1)
}

#[cold]
fn report(lua: Lua<'_>, raise: Raise, name: &[u8]) -> Error {
    if raise == Raise::Value {
        count_once(lua);
    }
    let error = describe(lua, raise);
    match lua.host(|host| host.position.take()) {
        Some(position) => {
            Error::join(&[error.text(), b" script: ", name, b", on ", &position, b"."])
        }
        None => error,
    }
}

fn describe(lua: Lua<'_>, raise: Raise) -> Error {
    if let Some(reason) = lua.host(|host| host.halt.clone()) {
        return reason;
    }
    if raise == Raise::Memory {
        return OUT_OF_MEMORY;
    }
    let text = match lua.kind(-1) {
        Type::Table => {
            lua.push_field(-1, "err");
            return Error::join(&[lua.bytes(-1).unwrap_or(b"ERR unknown error")]);
        }
        Type::Boolean if lua.is_true(-1) => b"true",
        Type::Boolean => &b"false"[..],
        kind => lua.bytes(-1).unwrap_or(kind.name().as_bytes()),
    };
    Error::join(&[b"ERR ", text])
}
