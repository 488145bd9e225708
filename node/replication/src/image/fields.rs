//! A [`Point`] as named fields, which are Redis's aux fields and two of our own.

use crate::{History, Point};

const ID: &str = "repl-id";
const OFFSET: &str = "repl-offset";
const DB: &str = "repl-stream-db";
const REIGN: &str = "keelkv-reign";
const ANCESTORS: &str = "keelkv-ancestors";

impl Point {
    /// No value has a space in it.
    pub(crate) fn fields(&self) -> Vec<(&'static str, String)> {
        let History { id, reign, ancestors } = &self.history;
        let ancestors: Vec<_> = ancestors.iter().map(|(id, end)| format!("{id}:{end}")).collect();
        vec![
            (DB, self.db.to_string()),
            (ID, id.to_string()),
            (OFFSET, self.offset.to_string()),
            (REIGN, reign.to_string()),
            (ANCESTORS, ancestors.join(",")),
        ]
    }

    pub(crate) fn from_fields<'a>(field: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        let ancestors = field(ANCESTORS).unwrap_or("").split_terminator(',').map(|ancestor| {
            let (id, end) = ancestor.split_once(':')?;
            Some((id.parse().ok()?, end.parse().ok()?))
        });
        let history = History {
            id: field(ID)?.parse().ok()?,
            reign: field(REIGN).unwrap_or("0").parse().ok()?,
            ancestors: ancestors.collect::<Option<_>>()?,
        };
        // Offsets only grow, and Redis keeps them in a signed word.
        let offset = field(OFFSET)?.parse().ok().filter(|&offset| offset < 1 << 62)?;
        Some(Self { history, offset, db: field(DB)?.parse().ok()? })
    }
}
