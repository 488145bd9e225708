//! What SRANDMEMBER, HRANDFIELD and ZRANDMEMBER have in common.

use keelkv_engine::prelude::*;

const OUT_OF_RANGE: Error = Error::new("ERR value is out of range");
/// The reply for an empty string.
const SHORTEST_PICK_BYTES: usize = 6;

/// `count [WITHVALUES]`, where a negative count allows repeats.
#[derive(Clone, Copy)]
pub struct Picks {
    pub count: usize,
    pub repeats: bool,
    /// Each element comes with its value or score.
    pub paired: bool,
    max_reply_bytes: usize,
}

impl Picks {
    pub fn parse(cx: &Ctx<'_>, mut args: Args<'_>, pair_option: Option<&str>) -> Result<Self> {
        let count = args.int_in(-i64::MAX..=i64::MAX)?;
        let paired = pair_option.is_some_and(|option| args.take(option));
        args.finish()?;
        if paired && count.abs() > i64::MAX / 2 {
            return Err(OUT_OF_RANGE);
        }
        let max_reply_bytes = cx.db.settings().proto_max_bulk_len;
        Ok(Self {
            count: count.unsigned_abs() as usize,
            repeats: count < 0,
            paired,
            max_reply_bytes,
        })
    }

    /// Replies with all of `picks`. `write` writes one, with its value if they are paired.
    pub fn reply<T>(self, reply: &mut Reply, picks: Vec<T>, write: impl Fn(&mut Reply, T)) {
        self.begin(reply, picks.len());
        for pick in picks {
            self.begin_pick(reply);
            write(reply, pick);
        }
    }

    /// Replies with `count` picks that `write` makes. No collection bounds the size of this
    /// reply, so it is refused once it passes `proto-max-bulk-len`.
    pub fn reply_repeating(self, reply: &mut Reply, mut write: impl FnMut(&mut Reply)) -> Result {
        if self.count > self.max_reply_bytes / SHORTEST_PICK_BYTES {
            return Err(OUT_OF_RANGE);
        }
        let start = reply.bytes.len();
        self.begin(reply, self.count);
        for _ in 0..self.count {
            if reply.bytes.len() - start > self.max_reply_bytes {
                return Err(OUT_OF_RANGE);
            }
            self.begin_pick(reply);
            write(reply);
        }
        Ok(())
    }

    fn begin(self, reply: &mut Reply, count: usize) {
        reply.array(if self.paired && !reply.is_resp3() { count * 2 } else { count });
    }

    fn begin_pick(self, reply: &mut Reply) {
        if self.paired && reply.is_resp3() {
            reply.array(2);
        }
    }
}
