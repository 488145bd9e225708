//! RDB, DUMP and AOF: formats and files.

pub mod disk;
pub mod dump;
pub mod manifest;
pub mod rdb;
