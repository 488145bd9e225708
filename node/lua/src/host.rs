//! What library functions know about the job that Lua is doing. None of it outlives the job.

use std::time::{Duration, Instant};

use keelkv_engine::Error;

use crate::flags::ScriptFlags;
use crate::run::Run;

pub struct Host<'r, 'c> {
    pub job: Job<'r, 'c>,
    pub memory_limit: usize,
    /// Why the job has to end.
    pub halt: Option<Error>,
    /// Where in the source it failed.
    pub position: Option<Vec<u8>>,
    /// The state of `math.random`, once it is seeded.
    pub random: Option<u64>,
    /// The settings of `cjson`, if they have been changed.
    pub json: Option<Box<[i32]>>,
    pub touched_collector: bool,
    pub commands: u32,
    /// The first look at the clock, which most scripts end before.
    started: Option<Instant>,
}

pub enum Job<'r, 'c> {
    Compile,
    Run(Run<'r, 'c>),
    /// A library is registering its functions, each with its callback's place in the registry.
    Load {
        timeout: Duration,
        functions: Vec<(Signature, i32)>,
    },
}

pub struct Signature {
    pub name: Vec<u8>,
    pub description: Option<Vec<u8>>,
    pub flags: ScriptFlags,
}

impl<'r, 'c> Host<'r, 'c> {
    #[inline]
    pub fn new(job: Job<'r, 'c>, memory_limit: usize) -> Self {
        Self {
            job,
            memory_limit,
            halt: None,
            position: None,
            random: None,
            json: None,
            touched_collector: false,
            commands: 0,
            started: None,
        }
    }

    #[inline]
    pub fn run(&mut self) -> &mut Run<'r, 'c> {
        match &mut self.job {
            Job::Run(run) => run,
            _ => unreachable!("only a running script can reach what calls this"),
        }
    }

    pub fn may_go_on(&mut self) -> bool {
        if self.halt.is_none() {
            let started = *self.started.get_or_insert_with(Instant::now);
            self.halt = match &mut self.job {
                Job::Run(run) => run.watch(started).err(),
                Job::Load { timeout, .. } if started.elapsed() > *timeout => {
                    Some(Error::new("ERR FUNCTION LOAD timeout"))
                }
                Job::Load { .. } | Job::Compile => None,
            };
        }
        self.halt.is_none()
    }
}
