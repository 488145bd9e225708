from differential.grammar import Family, Token
from differential.tokens import COMMON, keys, mostly, one_of


def _degrees(centre: float, limit: float) -> Token:
    """Never the same twice, because Redis leaves the order of equal distances open."""
    return lambda draw: (
        b"%.9f" % draw.choice([draw.gauss(centre, 0.05), draw.gauss(centre, 2), draw.uniform(-limit, limit)])
    )


_longitude = _degrees(13, 180)
_latitude = _degrees(52, 85)
_invalid = one_of(181, -180.5, "x", "", "nan", "inf")

TOKENS = COMMON | {
    "geo": keys("geo", one_of("none", "text")),
    "lon": mostly(_longitude, _invalid, 0.01),
    "lat": mostly(_latitude, _invalid, 0.01),
    "valid_lon": _longitude,
    "valid_lat": _latitude,
    "edge_lon": one_of(180, -180, 0, 179.9999, -179.9999),
    "edge_lat": one_of(85.05112878, -85.05112878, 85.06, 0, 85, -85),
    "size": mostly(one_of(0, 1, 5.5, 20, 150, 700, 5000, 25000, 3_000_000), one_of(-1, "x", "", "nan"), 0.05),
    "unit": mostly(one_of("M", "KM", "FT", "MI", "km", "km", "km", "mi"), one_of("yd", ""), 0.02),
}
POINT = "<$lon $lat|$lon $lat|$edge_lon $lat|$lon $edge_lat>"
AREA = f"<FROMMEMBER $member|FROMLONLAT {POINT}> <BYRADIUS $size $unit|BYBOX $size $size $unit>"
SHOW = "[WITHCOORD] [WITHDIST] [WITHHASH] [COUNT $count [ANY]] [ASC|DESC]"
KEEP = "[COUNT $count] [ASC|DESC]"

FAMILY = Family(
    TOKENS,
    {
        5: f"""
            GEOADD $geo [NX|XX] [CH] {{{POINT} $member}}
            GEOSEARCH $geo {AREA} {SHOW}
        """,
        2: f"""
            GEODIST $geo $member $member [$unit]
            <GEOHASH|GEOPOS> $geo [{{$member}}]
            <GEORADIUS|GEORADIUS_RO> $geo {POINT} $size $unit {SHOW}
            <GEORADIUSBYMEMBER|GEORADIUSBYMEMBER_RO> $geo $member $size $unit {SHOW}
            GEOSEARCHSTORE found $geo {AREA} {KEEP} [STOREDIST] ; ZRANGE found 0 -1 WITHSCORES
        """,
        1: f"""
            GEOADD $geo {{{{$valid_lon $valid_lat $plain}}}}
            <GEORADIUS $geo {POINT}|GEORADIUSBYMEMBER $geo $member> $size $unit {KEEP} <STORE|STOREDIST> found
            <GEORADIUS|GEORADIUS_RO> $geo 13 52 9 <M|KM|FT|MI> [WITHDIST] STORE found
            GEOSEARCH $geo [FROMMEMBER $member] [FROMLONLAT 13 52] [BYRADIUS 9 KM] [BYBOX 9 9 KM] [ANY|STOREDIST]
            GEOSEARCHSTORE found $geo {AREA} <COUNT 5000 ANY|WITHDIST>
            <ZREM $geo {{$member}}|ZSCORE $geo $member|DEL $geo>
        """,
    },
    setup="!SET text a",
)
