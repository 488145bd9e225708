//! Transcripts, simulations, tests with real processes, and benchmarks.

pub mod harness;

#[cfg(test)]
mod e2e;
#[cfg(test)]
mod persistence;
#[cfg(test)]
mod released;
#[cfg(test)]
mod replay;
#[cfg(test)]
mod sim;
#[cfg(test)]
mod table;
#[cfg(test)]
mod transcripts;
