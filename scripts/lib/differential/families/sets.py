from differential.grammar import Family
from differential.tokens import COMMON, SCAN_OPTIONS

FAMILY = Family(
    COMMON,
    {
        4: """
            SADD $set <{$member}|{$natural}>
            SREM $set <{$member}|{$natural}>
        """,
        2: """
            <SINTER|SUNION|SDIFF> {$set}
            <SINTERSTORE|SUNIONSTORE|SDIFFSTORE> $set {$set}
            SINTERCARD #{$set} [LIMIT $count]
            SISMEMBER $set $member
            SMISMEMBER $set {$member}
            SMOVE $set $set $member
            <SCARD|SMEMBERS> $set
        """,
        1: f"""
            SADD $set <{{{{$natural}}}}|{{{{$plain}}}}|{{{{$member}}}}>
            SPOP $set [$count]
            SRANDMEMBER $set [$sample]
            SSCAN $set {SCAN_OPTIONS}
            <DEL $set|PEXPIREAT $set $at_millis>
        """,
    },
)
