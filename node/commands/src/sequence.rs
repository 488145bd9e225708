//! What the commands of lists and of sorted sets have in common.

use std::ops::Range;

use keelkv_engine::prelude::*;

/// The positions from `start` to `stop`, both included. Negative ones count from the end.
#[inline]
pub fn span(start: i64, stop: i64, len: usize) -> Range<usize> {
    let [start, stop] = [start, stop].map(|at| if at < 0 { at + len as i64 } else { at });
    let (start, stop) = (start.max(0), stop.min(len as i64 - 1));
    if start > stop { 0..0 } else { start as usize..stop as usize + 1 }
}

/// `numkeys key [key ...] end [COUNT count]`, as LMPOP and ZMPOP take it.
pub struct MultiPop<'a, End> {
    pub keys: &'a [&'a [u8]],
    pub end: End,
    pub count: usize,
}

impl<'a, End> MultiPop<'a, End> {
    pub fn parse(mut args: Args<'a>, parse_end: fn(&mut Args<'_>) -> Result<End>) -> Result<Self> {
        let key_count = args.count_or(1, Error::new("ERR numkeys should be greater than 0"))?;
        let mut request =
            Self { keys: args.several(key_count)?, end: parse_end(&mut args)?, count: 1 };
        if args.take("COUNT") {
            request.count = args.count_or(1, Error::new("ERR count should be greater than 0"))?;
        }
        args.finish().map(|()| request)
    }
}
