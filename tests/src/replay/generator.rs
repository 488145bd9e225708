//! Generates requests from templates, on a few keys so that commands interact.
//!
//! In a template, `<a|b>` is one of its alternatives, `[a|b]` is one of them or nothing, and `$name`
//! is an entry of [`VARIABLES`] or a value from [`Generator::compute_variable`].

use fastrand::Rng;
use keelkv_persist::dump::libraries_payload;
use keelkv_types::UnixMs;

pub type Request = Vec<Vec<u8>>;

/// More than a lookup removes the expired fields of.
const LARGE_HASH_FIELD_COUNT: usize = 1100;

/// The type that each key usually has.
pub const KEYS_BY_TYPE: &[(&str, &[&str])] = &[
    ("string", &["s1", "s2", "n1", "p1", "p2"]),
    ("list", &["l1", "l2"]),
    ("hash", &["h:1", "h:2", "h:3"]),
    ("set", &["e1", "e2"]),
    ("zset", &["z1", "z2", "g1"]),
    ("stream", &["x1", "x2"]),
];

const VARIABLES: &[(&str, &str)] = &[
    ("key", "<s1|s2|n1|l1|l2|h:1|h:2|h:3|e1|e2|z1|z2|g1|x1|p1|p2|out>"),
    ("string", "<s1|s1|s2|s2|n1|$key>"),
    ("counter", "<n1|n1|n1|$key>"),
    ("list", "<l1|l1|l2|l2|$key>"),
    ("hash", "<h:1|h:1|h:2|h:3|$key>"),
    ("set", "<e1|e1|e2|e2|$key>"),
    ("zset", "<z1|z1|z2|z2|$key>"),
    ("geo", "<g1|g1|g1|$key>"),
    ("stream", "<x1|x1|x1|x1|x1|x1|x2|$key>"),
    ("hll", "<p1|p1|p2|p2|$key>"),
    ("value", "<1|2|3|1|2|3|-7|2.5|a|b|alice|a-value-longer-than-the-replica-packs>"),
    ("values", "$value [$value] [$value $value $value]"),
    ("field", "<f|f|g|1>"),
    ("fields", "FIELDS <1 $field|2 $field $field>"),
    ("small", "<0|1|1|2|3>"),
    ("count", "<1|2|5>"),
    ("index", "<0|1|2|-1|-2>"),
    ("score", "<0|-0|1|1|2|0.1|-3.7|1e17|inf|-inf>"),
    ("millis", "<1|5|20|100|3000>"),
    ("expiry", "<EX 1|PX $millis|PX $millis|EXAT $unix_seconds|PXAT $unix_millis>"),
    ("condition", "[NX|XX|GT|LT]"),
    ("side", "<LEFT|RIGHT>"),
    ("db", "<0|0|1>"),
    ("lex", "<-|+|(1|(a|(b>"),
    ("point", "<13.36|13.4|15.08> <38.11|37.5>"),
    ("id", "$period-<0|0|1|1|2|3|4>"),
    ("ids", "IDS <1 $id|2 $id $id>"),
    ("group", "<readers|readers|readers|writers>"),
    ("consumer", "<c1|c2>"),
    ("references", "[KEEPREF|DELREF|ACKED]"),
    ("trim", "<MAXLEN <2|5|9>|MINID $id|MAXLEN ~ $small [LIMIT 3]|MINID ~ $id> $references"),
    ("pattern", "<h:*->$field|h:*->f|s*|#>"),
    ("aggregate", "[WEIGHTS $score $score] [AGGREGATE <SUM|MIN|MAX|COUNT>]"),
];

const TEMPLATES: &[&str] = &[
    // Strings and bitmaps
    "SET $string $value [NX|XX|IFEQ $value|IFNE $value] [GET] [$expiry|KEEPTTL]",
    "<SETNX|GETSET|APPEND|DELIFEQ> $string $value",
    "<SETEX $string 1|PSETEX $string $millis> $value",
    "<MSET|MSETNX> $string $value $key $value",
    "MSETEX 2 $string $value $string $value [NX|XX] [$expiry|KEEPTTL]",
    "<GETEX $key [$expiry|PERSIST]|GETDEL $string|DELEX $string [IFEQ $value|IFNE $value]>",
    "<<INCR|DECR> $counter|<INCRBY|DECRBY|INCRBYFLOAT> $counter $value>",
    "INCREX $counter [BYINT 2|BYFLOAT 0.1] [SATURATE] [UBOUND 5] [$expiry [ENX]|PERSIST]",
    "<SETRANGE $string $small $value|SETBIT $string $count <0|1>>",
    "BITFIELD $string [OVERFLOW <SAT|FAIL>] <SET|INCRBY> u4 $small $count [INCRBY i8 3 100]",
    "BITOP <AND|OR|XOR|DIFF|ONE> $string $string $string",
    // Keys and databases
    "<DEL|UNLINK|PERSIST> $key",
    "<EXPIRE $key <1|-1>|EXPIREAT $key $unix_seconds> $condition",
    "<PEXPIRE $key $millis|PEXPIREAT $key $unix_millis> $condition",
    "<RENAME|RENAMENX> $key $key",
    "<COPY $key $key [DB $db] [REPLACE]|MOVE $key $db>",
    "<RESTORE|RESTORE-ASKING> $key <0 $payload|$millis $payload|$unix_millis $payload ABSTTL> [REPLACE]",
    "SORT <$list|$set|$zset> [BY <$pattern|nosort>] [LIMIT 0 2] [GET $pattern] [DESC] [ALPHA] STORE out",
    "SORT <$list|$set> ALPHA GET $pattern STORE <out|$list>",
    "<SELECT $db|SELECT 0|SELECT 0|SELECT 0|SELECT 0|SWAPDB 0 1>",
    // Lists
    "<LPUSH|RPUSH> $list $values",
    "<LPUSHX|RPUSHX> $list $values",
    "<<LPOP|RPOP> $list [$small]|<BLPOP|BRPOP> $list $list 0>",
    "<LMPOP|BLMPOP 0> 2 $list $list $side [COUNT $count]",
    "<RPOPLPUSH $list $list|BRPOPLPUSH $list $list 0>",
    "<LMOVE $list $list $side $side|BLMOVE $list $list $side $side 0>",
    "<LINSERT $list <BEFORE|AFTER> $value|LREM $list $index> $value",
    "LSET $list $index $value",
    "RPUSH $list $values $values",
    "LTRIM $list $index $index",
    // Hashes
    "<HSET|HMSET> $hash $field $value [$field $value]",
    "<HSETNX|HINCRBY|HINCRBYFLOAT> $hash $field $value",
    "HSETEX $hash [FNX|FXX] [$expiry|KEEPTTL] FIELDS 2 $field $value $field $value",
    "HSETEX $hash PX $millis FIELDS 1 $field $value",
    "<HDEL $hash $field|HGETDEL $hash $fields|HGETEX $hash [$expiry|PERSIST] $fields>",
    "HPERSIST $hash $fields",
    "<HEXPIRE $hash $small|HEXPIREAT $hash $unix_seconds> $condition $fields",
    "<HPEXPIRE $hash $millis|HPEXPIREAT $hash $unix_millis> $condition $fields",
    // Sets
    "<SADD|SADD|SREM> $set $values",
    "SADD $set $values $values",
    "SPOP $set [$small]",
    "SMOVE $set $set $value",
    "<SINTERSTORE|SUNIONSTORE|SDIFFSTORE> $set $set $set",
    // Sorted sets and geospatial indexes
    "ZADD $zset [NX|XX|GT|LT] [CH] <INCR|$score $value|$score $value $score $value> $score $value",
    "ZADD $zset $score $value $score $value $score $value",
    "<ZINCRBY $zset $score $value|ZREM $zset $values>",
    "<<ZPOPMIN|ZPOPMAX> $zset [$small]|<BZPOPMIN|BZPOPMAX> $zset $zset 0>",
    "<ZMPOP|BZMPOP 0> 2 $zset $zset <MIN|MAX> [COUNT $count]",
    "<ZREMRANGEBYRANK $zset $index $index|ZREMRANGEBYSCORE $zset $score $score>",
    "ZREMRANGEBYLEX $zset $lex $lex",
    "ZRANGESTORE $zset $zset <$index $index|$score $score BYSCORE|$lex $lex BYLEX> [REV]",
    "<<ZUNIONSTORE|ZINTERSTORE> $zset 2 $zset <$zset|$set> $aggregate|ZDIFFSTORE $zset 2 $zset $set>",
    "GEOADD $geo [NX|XX] $point $value $point $value",
    "<GEORADIUS $geo $point|GEORADIUSBYMEMBER $geo $value> 200 km [COUNT 2 [ANY]] <STORE|STOREDIST> out",
    "GEOSEARCHSTORE $zset $geo FROMLONLAT $point <BYRADIUS|BYBOX 90> 200 km [COUNT 1 [ANY]] [STOREDIST]",
    // HyperLogLogs
    "<PFADD $hll $values|PFMERGE $hll $hll $hll>",
    "<PFCOUNT $hll [$hll]|PFDEBUG TODENSE $hll>",
    // Streams
    "XADD $stream [NOMKSTREAM] [$trim] <$id|$period-*> $field $value",
    "XADD <x1 $period-*|x1 $period-*|x2 [$trim] *> $field $value",
    "XADD x1 $period-* $field $value",
    "<XTRIM $stream $trim|XDEL $stream $id $id|XDELEX $stream $references $ids>",
    "XSETID $stream $id [ENTRIESADDED <3|50>] [MAXDELETEDID $id]",
    "XGROUP CREATE $stream $group <0|0|$id> [MKSTREAM] [ENTRIESREAD $count]",
    "XGROUP CREATE x1 readers 0 MKSTREAM",
    "XGROUP <SETID $stream $group <0|$id> [ENTRIESREAD $count]|DESTROY $stream writers>",
    "XGROUP <CREATECONSUMER|DELCONSUMER> $stream $group $consumer",
    "XREADGROUP GROUP $group $consumer [COUNT $count] [BLOCK 0] [CLAIM $millis] [NOACK] STREAMS $stream $unread",
    "XREADGROUP GROUP readers $consumer STREAMS x1 <0|$unread|$unread>",
    "XACK $stream $group $id $id $id",
    "XACKDEL $stream $group $references $ids",
    "XCLAIM $stream $group $consumer <0|$millis> $id $id [IDLE $millis|TIME $unix_millis] [RETRYCOUNT 3] [FORCE] [JUSTID] [LASTID $id]",
    "XAUTOCLAIM $stream $group $consumer <0|$millis> 0 [COUNT $count] [JUSTID]",
    "XNACK $stream $group <SILENT|FAIL|FATAL> $ids [FORCE]",
    // Functions, and reads that delete expired keys
    "FUNCTION <LOAD [REPLACE] $library|DELETE library|FLUSH|RESTORE $libraries [FLUSH|REPLACE]>",
    "<EXISTS $key|HGETALL $hash|SCAN 0|RANDOMKEY>",
];

/// These are slow, or delete the data that the others need.
const RARE_TEMPLATES: &[&str] =
    &["<FLUSHDB|FLUSHALL> [ASYNC]", "HSET <h:1|h:2> $large_hash", "HSET <h:1|h:2> $large_hash"];

const LIBRARY: &str =
    "#!lua name=library\nredis.register_function('get_one', function() return 1 end)";

pub struct Generator {
    pub rng: Rng,
    /// The primary's time.
    pub now: UnixMs,
    /// What RESTORE gets: a reply of DUMP.
    pub payload: Vec<u8>,
}

impl Generator {
    pub fn generate_request(&mut self) -> Request {
        let templates = if self.rng.usize(..100) == 0 { RARE_TEMPLATES } else { TEMPLATES };
        let template = templates[self.rng.usize(..templates.len())];
        self.expand_template(template)
    }

    pub fn expand_template(&mut self, template: &str) -> Request {
        let text = self.expand_text(template);
        let convert_word = |word: &str| match word {
            "%payload" => self.payload.clone(),
            "%library" => LIBRARY.into(),
            "%libraries" => libraries_payload([LIBRARY]),
            word => word.into(),
        };
        text.split_whitespace().map(convert_word).collect()
    }

    fn expand_text(&mut self, mut template: &str) -> String {
        let mut text = String::new();
        while let Some(start) = template.find(['<', '[', '$']) {
            text += &template[..start];
            let (marker, rest) = template[start..].split_at(1);
            if marker == "$" {
                let end = rest.find(|c: char| !c.is_ascii_lowercase() && c != '_');
                let (name, rest) = rest.split_at(end.unwrap_or(rest.len()));
                text += &self.compute_variable(name);
                template = rest;
                continue;
            }
            let (alternatives, rest) = split_alternatives(rest);
            if marker == "<" || self.rng.bool() {
                let index = self.rng.usize(..alternatives.len());
                text += &self.expand_text(alternatives[index]);
            }
            template = rest;
        }
        text + template
    }

    fn compute_variable(&mut self, name: &str) -> String {
        match name {
            "unix_millis" => (self.now + self.rng.i64(-5..100)).to_string(),
            "unix_seconds" => (self.now / 1000 + self.rng.i64(0..3)).to_string(),
            // The first part of a stream id. It changes slowly, so that random ids usually exist.
            "period" => (self.now / 400).to_string(),
            "unread" => ">".into(),
            "large_hash" => (0..LARGE_HASH_FIELD_COUNT).map(|n| format!("{n} {n} ")).collect(),
            // These may contain spaces, so they are substituted after the text is split.
            "payload" | "library" | "libraries" => format!("%{name}"),
            _ => {
                let variable = VARIABLES.iter().find(|(known, _)| *known == name);
                self.expand_text(variable.unwrap_or_else(|| panic!("unknown variable ${name}")).1)
            }
        }
    }
}

/// Splits the text after an opening bracket into its alternatives and what follows the closing one.
fn split_alternatives(text: &str) -> (Vec<&str>, &str) {
    let (mut alternatives, mut start, mut depth) = (Vec::new(), 0, 0);
    for (index, character) in text.char_indices() {
        match character {
            '>' if text[..index].ends_with("*-") => {} // the arrow of a SORT pattern
            '<' | '[' => depth += 1,
            '>' | ']' if depth > 0 => depth -= 1,
            '|' | '>' | ']' if depth == 0 => {
                alternatives.push(&text[start..index]);
                start = index + 1;
                if character != '|' {
                    return (alternatives, &text[start..]);
                }
            }
            _ => {}
        }
    }
    panic!("unclosed bracket before {text:?}")
}
