"""Turns templates into random commands.

    WORD        itself                      [a b|c]   nothing, or one of the choices
    $name       a token's value             <a b|c>   one of the choices
    {a b}       once or a few times         #{a b}    the same, after the count
    {{a b}}     up to a few hundred times   a ; b     two commands that stay together

Optional parts are sometimes repeated or reordered, and a few commands are damaged to test syntax errors.
A template that starts with `!` is never disturbed: use that where a changed command could block or be ambiguous.
"""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from harness.resp import Command

# Commands that only make sense together.
Step: TypeAlias = list[Command]


class Draw(random.Random):
    """The random source of one episode, with what tokens remember during it."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.used_durations: set[int] = set()
        self.stream_clock = 0
        self.member_range = self.choice([6, 6, 20, 300, 1500])

    def below(self, limit: int) -> int:
        return int(self.random() * limit)


Token: TypeAlias = Callable[[Draw], bytes]
_Part: TypeAlias = Callable[[Draw, Command], None]

_LEXEME = re.compile(r"\{\{|\}\}|#\{|[\[\]<>{}|]|[^\s\[\]<>{}|]+")
_CLOSERS = {"[": "]", "<": ">", "{": "}", "#{": "}", "{{": "}}"}
_JUNK = [b"", b"junk", b"1.5x", b"a b\r\n"]
# Put before an arbitrary number, these would make the outcome depend on the clock.
_TIMED = {b"EX", b"PX", b"EXAT", b"PXAT", b"BLOCK", b"IDLE", b"TIME", b"CLAIM"}
_DAMAGE_RATE = 0.06


class Template:
    def __init__(self, text: str, tokens: Mapping[str, Token]) -> None:
        self.is_fixed = text.startswith("!")
        self._tokens = tokens
        sources = text.lstrip("!").split(";")
        self.words = {word.encode() for word in re.findall(r"(?<![$\w])[A-Z][A-Z0-9_]*", text)}
        self._keywords = sorted(self.words - _TIMED)
        self._commands = [self._choice(iter(_LEXEME.findall(source)), "") for source in sources]

    def generate(self, draw: Draw) -> Step:
        step = []
        for emit in self._commands:
            command: Command = []
            emit(draw, command)
            if not self.is_fixed and len(command) > 1 and draw.random() < _DAMAGE_RATE:
                self._damage(draw, command)
            step.append(command)
        return step

    def _damage(self, draw: Draw, command: Command) -> None:
        at = draw.randrange(1, len(command))
        stray = draw.choice(draw.choice([_JUNK, self._keywords]))
        match draw.below(6):
            case 0:
                del command[at:]
            case 1:
                del command[at]
            case 2:
                command[at] = stray
            case 3:
                command.insert(at, stray)
            case 4:
                command.append(stray)
            case _:
                command[:] = [arg.lower() if arg in self.words else arg for arg in command]

    def _choice(self, lexemes: Iterator[str], closer: str) -> _Part:
        choices: list[list[tuple[bool, _Part]]] = [[]]
        for lexeme in lexemes:
            if lexeme == closer:
                break
            if lexeme == "|":
                choices.append([])
            else:
                choices[-1].append((lexeme == "[", self._part(lexeme, lexemes)))
        parts = [self._sequence(choice) for choice in choices]
        return parts[0] if len(parts) == 1 else lambda draw, out: parts[draw.below(len(parts))](draw, out)

    def _sequence(self, marked: list[tuple[bool, _Part]]) -> _Part:
        parts = [part for _, part in marked]
        optional = [index for index, (is_optional, _) in enumerate(marked) if is_optional]
        can_reorder = len(optional) > 1 and not self.is_fixed

        def emit(draw: Draw, out: Command) -> None:
            order = parts
            if can_reorder and draw.random() < 0.2:
                order = parts.copy()
                first, second = draw.sample(optional, 2)
                order[first], order[second] = order[second], order[first]
            for part in order:
                part(draw, out)

        return emit

    def _part(self, lexeme: str, lexemes: Iterator[str]) -> _Part:
        if lexeme not in _CLOSERS:
            if lexeme.startswith("$") and lexeme != "$":
                token = self._tokens[lexeme[1:]]
                return lambda draw, out: out.append(token(draw))
            word = lexeme.encode()
            return lambda _, out: out.append(word)
        inner = self._choice(lexemes, _CLOSERS[lexeme])
        if lexeme == "<":
            return inner
        counts = {"[": [0] * 16 + [1] * 13 + [1 if self.is_fixed else 2], "{{": [5, 10, 20, 40, 127, 129, 200, 600]}
        repeats = counts.get(lexeme, [1, 1, 1, 2, 2, 3, 5])

        def emit(draw: Draw, out: Command) -> None:
            count = repeats[draw.below(len(repeats))]
            if lexeme == "#{":
                is_honest = self.is_fixed or draw.random() < 0.95
                out.append(b"%d" % (count if is_honest else draw.choice([0, -1, count - 1, count + 1, 2**63 - 1])))
            for _ in range(count):
                inner(draw, out)

        return emit


class Family:
    """Templates with weights, and the tokens that they use."""

    def __init__(self, tokens: Mapping[str, Token], weighted: Mapping[int, str], setup: str = "") -> None:
        """`weighted` maps a weight to templates, one a line. The lines of `setup` start each episode."""

        def parse(lines: str) -> list[Template]:
            return [Template(line.strip(), tokens) for line in lines.replace("\\\n", "").splitlines() if line.strip()]

        self.setup = parse(setup)
        self.templates = [template for weight, lines in weighted.items() for template in parse(lines) * weight]
