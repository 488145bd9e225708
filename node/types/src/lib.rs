//! The data types and their encodings.
//!
//! Every key is one [`Item`]. A small value lies in the item's body, and a large one is boxed.
//! Each type has a module that reads and edits items of its [`Kind`] through [`Type`].

pub mod bitmap;
mod element;
pub mod geo;
pub mod glob;
pub mod hash;
mod hashtable;
pub mod hyperloglog;
pub mod item;
pub mod limits;
pub mod list;
mod listpack_size;
mod long_double;
pub mod number;
pub mod packed;
pub mod prefetch;
pub mod rarities;
pub mod set;
mod shareable;
pub mod stream;
pub mod string;
pub mod table;
mod value;
mod vectors;
pub mod zset;

pub use element::{AsElement, Element, Text};
pub use hash::Hash;
pub use hashtable::sample;
pub use item::{Item, Kind, Label, Large, UnixMs};
pub use limits::Limits;
pub use list::List;
pub use long_double::LongDouble;
pub use set::Set;
pub use stream::Stream;
pub use string::Str;
pub use table::{ItemTable, KeyHash};
pub use value::Type;
pub use zset::ZSet;
