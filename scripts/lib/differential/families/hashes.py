from differential.grammar import Family
from differential.tokens import COMMON, SCAN_OPTIONS, TTL_OPTIONS

FIELDS = "FIELDS #{$member}"

FAMILY = Family(
    COMMON,
    {
        5: f"""
            HSET $hash {{$member $value}}
            HSETEX $hash [FNX|FXX] [{TTL_OPTIONS}|KEEPTTL] FIELDS #{{$member $value}}
            <HTTL|HPTTL|HEXPIRETIME|HPEXPIRETIME> $hash {FIELDS}
        """,
        2: f"""
            <HGET|HEXISTS|HSTRLEN> $hash $member
            <HGETALL|HKEYS|HVALS|HLEN> $hash
            HDEL $hash {{$member}}
            HMGET $hash {{$member}}
            HINCRBY $hash $member $int
            HINCRBYFLOAT $hash $member $float
            <HEXPIRE $hash $seconds|HPEXPIRE $hash $millis> [NX|XX|GT|LT] {FIELDS}
            <HEXPIREAT $hash $at_seconds|HPEXPIREAT $hash $at_millis> [NX|XX|GT|LT] {FIELDS}
            HGETEX $hash [{TTL_OPTIONS}|PERSIST] {FIELDS}
            <HPERSIST|HGETDEL> $hash {FIELDS}
        """,
        1: f"""
            HSET $hash <{{{{$plain $natural}}}}|{{{{$member $value}}}}|$member $int|$member $float>
            HMSET $hash {{$member $value}}
            HSETNX $hash $member $value
            HRANDFIELD $hash [$sample [WITHVALUES]]
            HSCAN $hash {SCAN_OPTIONS} [NOVALUES]
            !<HGETEX $hash {FIELDS} [{TTL_OPTIONS}|PERSIST]|HEXPIRE $hash $seconds {FIELDS} [NX|XX|GT|LT]>
            !HSETEX $hash FIELDS #{{$member $value}} [{TTL_OPTIONS}|KEEPTTL] [FNX|FXX]
            !<DEL $hash|PEXPIREAT $hash $at_millis|COPY $hash $hash REPLACE|HPEXPIRE $hash 1 FIELDS 1 $plain>
        """,
    },
)
