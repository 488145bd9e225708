"""Generates episodes: short runs of commands that start from empty servers."""

from itertools import pairwise

from differential.compare import upper
from differential.families import FAMILIES
from differential.grammar import Draw, Step, Template
from differential.probes import probe_for
from differential.tokens import COMMON
from harness.resp import Command

# "mixed" draws from several families at once, and "multi" does so inside transactions.
FAMILY_NAMES = [*FAMILIES, "mixed", "multi"]
STEPS_PER_EPISODE = 150

# Each setting's usual value, and one so low that a few commands cross it.
LIMITS = {
    b"hash-max-listpack-entries": (b"512", b"4"),
    b"set-max-intset-entries": (b"512", b"5"),
    b"set-max-listpack-entries": (b"128", b"4"),
    b"zset-max-listpack-entries": (b"128", b"4"),
    b"list-max-listpack-size": (b"-2", b"3"),
    b"stream-node-max-entries": (b"100", b"4"),
    b"hll-sparse-max-bytes": (b"3000", b"100"),
    # How many entries fill a node is Redis's own affair, but it decides what trimming with ~ removes.
    b"stream-node-max-bytes": (b"0", b"0"),
}

_ONE_KEY_OF_EACH_TYPE = [
    Template(f"!{text}", COMMON)
    for text in (
        "SET str0 $value",
        "RPUSH list0 a",
        "SADD set0 1",
        "HSET hash0 m0 1",
        "ZADD zset0 1 m0",
        "XADD stream0 0-1 f v",
    )
]
_WATCH = Template("!<WATCH {$key}|WATCH {$key}|UNWATCH|EXEC|DISCARD|WATCH>", COMMON)
_INSIDE_MULTI = Template("!<MULTI|WATCH $key|UNWATCH|PING|ECHO $value|GET|NOSUCHCOMMAND a>", COMMON)
_ENCODING = Template("!OBJECT ENCODING $key", COMMON)
_MIXED = [FAMILIES[name] for name in FAMILIES if name not in ("geo", "acl")]
_ALL_TEMPLATES = [template for family in FAMILIES.values() for template in family.templates]
WORDS = {b"MULTI", b"EXEC"}.union(*[template.words for template in [*_ALL_TEMPLATES, _WATCH]])


def _transaction(draw: Draw, templates: list[Template]) -> Step:
    body: Step = []
    for _ in range(draw.below(6)):
        step = draw.choice(templates).generate(draw) if draw.random() < 0.95 else _INSIDE_MULTI.generate(draw)
        if not any(probe_for(command) or command[0] == b"EXEC" for command in step):
            body += step
    return [[b"MULTI"], *body, [b"EXEC" if draw.random() < 0.9 else b"DISCARD"]]


def _is_answered_twice(command: Command) -> bool:
    """Redis 8.8 sends both the old value and an error for SET with GET and a digest of the wrong length."""
    if command[0].upper() != b"SET" or b"GET" not in (words := upper(command)):
        return False
    return any(word in (b"IFDEQ", b"IFDNE") and len(digest) != 16 for word, digest in pairwise(words))


def generate(family_name: str, draw: Draw, with_encodings: bool) -> list[Step]:
    families = [FAMILIES[family_name]] if family_name in FAMILIES else draw.sample(_MIXED, 3)
    templates = [template for family in families for template in family.templates]
    if with_encodings:
        templates += [_ENCODING] * (len(templates) // 5)
    steps: list[Step] = []
    if draw.random() < 0.4:
        steps += [[[b"CONFIG", b"SET", name, low]] for name, (usual, low) in LIMITS.items() if low != usual]
    setup = _ONE_KEY_OF_EACH_TYPE + [template for family in families for template in family.setup]
    steps += [template.generate(draw) for template in setup]
    for _ in range(STEPS_PER_EPISODE):
        if family_name == "multi" and draw.random() < 0.5:
            steps.append(_WATCH.generate(draw) if draw.random() < 0.4 else _transaction(draw, templates))
        else:
            steps.append(templates[draw.below(len(templates))].generate(draw))
    return [step for step in steps if not any(map(_is_answered_twice, step))]
