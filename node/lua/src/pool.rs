//! The interpreters of one kind. There are only as many as have had to run at the same time.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::interpreter::Interpreter;
use crate::slow::Kind;

const SEATS: usize = 128;

thread_local! {
    /// Where this thread last found an interpreter free.
    static USUAL_SEAT: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
#[repr(align(128))]
struct Seat {
    interpreter: Mutex<Option<Box<Interpreter>>>,
    used_bytes: AtomicUsize,
}

pub struct Pool {
    kind: Kind,
    /// Scripts run one at a time, so all use the first interpreter, and libraries keep one state.
    is_serial: bool,
    seats: Box<[Seat]>,
}

impl Pool {
    pub fn new(kind: Kind, is_serial: bool) -> Self {
        Self { kind, is_serial, seats: (0..SEATS).map(|_| Seat::default()).collect() }
    }

    #[inline]
    pub fn with<T>(&self, work: impl FnOnce(&mut Interpreter) -> T) -> T {
        let usual = if self.is_serial { 0 } else { USUAL_SEAT.get() };
        let try_seat = |index: usize| Some((index, self.seats[index].interpreter.try_lock()?));
        let (index, mut place) = try_seat(usual)
            .or_else(|| (0..SEATS).find_map(try_seat).inspect(|(index, _)| USUAL_SEAT.set(*index)))
            .unwrap_or_else(|| (usual, self.seats[usual].interpreter.lock()));
        let interpreter = place.get_or_insert_with(|| Box::new(Interpreter::new(self.kind)));
        let result = work(interpreter);
        let mut used_bytes = interpreter.machine.used_bytes();
        if interpreter.machine.is_spent {
            (*place, used_bytes) = (None, 0);
        }
        self.seats[index].used_bytes.store(used_bytes, Relaxed);
        result
    }

    /// Frees the interpreters that are idle. The others drop what is out of date as they go.
    pub fn release(&self) {
        for seat in &self.seats {
            if let Some(mut place) = seat.interpreter.try_lock() {
                *place = None;
                seat.used_bytes.store(0, Relaxed);
            }
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.seats.iter().map(|seat| seat.used_bytes.load(Relaxed)).sum()
    }
}
