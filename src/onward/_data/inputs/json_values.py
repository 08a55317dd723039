"""Cut JSON arrays, or objects that follow one another, into their values without holding the whole text.

No parser goes on after an error, so this finds the end of a malformed value by its layout.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from onward._data.inputs.decoding import DamagedArchive
from onward._data.inputs.limits import MAX_ROW_CHARS, MAX_SKIPPED_CHARS, EndlessRowError

COMMENT = ("//", "#", "```")  # what starts a line between rows that is not one

_MARGIN_CHARS = 512  # no pattern here looks further ahead, so nothing this near the buffer's end is judged
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_INDENT = re.compile(r"\n([ \t]*)\Z")
_FIRST_KEY = re.compile(r'\{\s*("[^"\n]{0,100}")')
_LEFTOVER = re.compile(r'"[^"\n]{0,100}":|[:\]}]')  # the rest of an object that closed too early
_STRAY_BRACKET = re.compile(r'\]\s{0,200}(?:[\]}":]|,\s{0,200}[{"])')  # the array goes on after it
_AFTER_ROW = re.compile(r"\s*(?:,\s*[{\]]|[{\]]|\Z)")
_TOKEN = re.compile(r'\\.|["\n,]|[\[{]+|[\]}]+')
_PLAIN_TEXT = re.compile(r'(?:[^"\\\n}]+|\\.)+')  # what a string can hold that ends nothing
_STRIDE_CHARS = 1 << 17  # the pattern above takes memory for each escape that it passes
_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode  # only the extent is wanted


class CutOff(Exception):
    """The text ended between two values of an array."""


class _Start(NamedTuple):
    """How an object starts, by which to know the next one."""

    indent: int | None  # None unless it is first on its line
    key: str | None  # its first, as a pattern


class JsonValues:
    def __init__(self, chunks: Iterator[str]) -> None:
        self.line = 1  # the one that `_at` is on
        self._chunks = chunks
        self._text = "\n"
        self._at = 1
        self._ended = False
        self._damage: DamagedArchive | None = None
        self._usual: _Start | None = None  # that of the first valid object

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each value's line and text, valid or not. One that is over the row limit is cut just beyond it."""
        in_array, whole = False, True
        while char := self._next_char():
            if char == ("]" if in_array else "[") and not _STRAY_BRACKET.match(self._text, self._at):
                in_array = not in_array
                self._at += 1
                continue
            line, end = self.line, self._end_of_valid()
            whole = end is not None
            if whole and char == "{" and self._usual is None:
                self._usual = self._start()
            text = self._take(end) if end is not None else self._take_malformed()
            if self._damage and not whole and self._at == len(self._text):
                break  # the damage explains it better
            yield line, text
        if self._damage:
            raise self._damage
        if in_array and whole:
            raise CutOff("the file ends before the array's closing `]`, so rows may be missing")

    def _read(self, chars: int) -> None:
        """Drop what is behind us, all but a margin, and add at least `chars` if there are that many."""
        dropped = max(0, self._at - _MARGIN_CHARS)
        pieces = [self._text[dropped:]]
        try:
            while chars > 0:
                pieces.append(next(self._chunks))
                chars -= len(pieces[-1])
        except StopIteration:
            self._ended = True
        except DamagedArchive as damage:
            self._ended, self._damage = True, damage
        self._text, self._at = "".join(pieces), self._at - dropped

    @property
    def _horizon(self) -> int:
        return len(self._text) if self._ended else len(self._text) - _MARGIN_CHARS

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self.line += text.count("\n")
        return text

    def _next_char(self) -> str:
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._at)
            assert gap is not None
            self._take(gap.end())
            if self._at >= self._horizon and not self._ended:
                self._read(_MARGIN_CHARS)
            elif self._text.startswith(COMMENT, self._at):
                self._take_until("\n")
            else:
                return self._text[self._at : self._at + 1]

    def _end_of_valid(self) -> int | None:
        while True:
            try:
                end: int = _scan(self._text, self._at)[1]
            except RecursionError:
                return None
            except json.JSONDecodeError as error:
                if self._ended or (error.pos < self._horizon and not error.msg.startswith("Unterminated")):
                    return None
            else:  # a string before a colon is a key, left over from an object that closed too early
                return None if self._text.startswith(":", end) else end
            held = len(self._text) - self._at
            if held > MAX_ROW_CHARS:
                return None
            self._read(min(held, MAX_ROW_CHARS + 1 - held))  # doubling keeps the rescans linear

    def _start(self) -> _Start:
        indent = _INDENT.search(self._text, max(0, self._at - _MARGIN_CHARS), self._at)
        key = _FIRST_KEY.match(self._text, self._at)
        is_object = self._text[self._at] == "{"
        return _Start(len(indent[1]) if indent and is_object else None, re.escape(key[1]) if key else None)

    def _take_malformed(self) -> str:
        usual, own = self._usual or _Start(None, None), self._start()
        indent = own.indent if usual.indent is None else usual.indent
        if indent is not None:  # the next row starts its line too, or else the array closes further left
            return self._take_until(rf"\n(?:[ \t]{{0,{indent}}}\{{|[ \t]{{0,{max(0, indent - 1)}}}\])")
        keys = "|".join(filter(None, [usual.key, own.key]))
        if not keys:
            return self._take_bracketed(_Brackets(None))
        next_row = rf",\s*\{{\s*(?:{keys})\s*:"
        if _LEFTOVER.match(self._text, self._at):
            return self._take_until(next_row)
        text = self._take_bracketed(_Brackets(rf"\s*{next_row}"))
        return text if _AFTER_ROW.match(self._text, self._at) else text + self._take_until(next_row)

    def _take_until(self, pattern: str) -> str:
        boundary, taken = re.compile(pattern), _BoundedText(self.line)
        while not (found := boundary.search(self._text, self._at)) and not self._ended:
            taken.add(self._take(max(self._at, self._horizon)))
            self._read(_MARGIN_CHARS)
        taken.add(self._take(found.start() if found else len(self._text)))
        return taken.text()

    def _take_bracketed(self, brackets: "_Brackets") -> str:
        taken = _BoundedText(self.line)
        if self._text[self._at] in "]}":  # closes nothing
            return self._take(self._at + 1)
        while True:
            end, closed = brackets.advance(self._text, self._at, self._horizon)
            taken.add(self._take(end))
            if closed or self._ended:
                return taken.text()
            self._read(_MARGIN_CHARS)


class _BoundedText:
    def __init__(self, line: int) -> None:
        self._line = line
        self._pieces: list[str] = []
        self._chars = 0

    def add(self, text: str) -> None:
        if self._chars <= MAX_ROW_CHARS:
            self._pieces.append(text)
        self._chars += len(text)
        if self._chars > MAX_SKIPPED_CHARS:
            raise EndlessRowError(f"line {self._line}")

    def text(self) -> str:
        return "".join(self._pieces)


class _Brackets:
    """Follows one value to its end.

    A stray quote or a lost bracket would hide that end. So the value also ends where an object with
    the same first key follows a closing brace, since rows tend to start alike.
    """

    def __init__(self, next_row: str | None) -> None:
        self._next_row = re.compile(next_row) if next_row else None
        self._depth = 0
        self._in_string = False

    def advance(self, text: str, start: int, horizon: int) -> tuple[int, bool]:
        """How far it got, and whether the value ends there."""
        while start < horizon:
            if self._in_string and (plain := _PLAIN_TEXT.match(text, start, start + _STRIDE_CHARS)):
                start = plain.end()
                continue
            token = _TOKEN.search(text, start)
            if token is None or token.start() >= horizon:
                break
            char, start = token[0][0], token.end()
            if char in '"\n':
                self._in_string = char == '"' and not self._in_string
            if not self._in_string:
                if char in "[{":
                    self._depth += len(token[0])
                elif char in "]}":
                    if len(token[0]) >= self._depth:
                        return token.start() + self._depth, True
                    self._depth -= len(token[0])
                elif char in ",\n" and self._depth == 0:
                    return token.start(), True
            if token[0][-1] == "}" and self._next_row and self._next_row.match(text, start):
                return start, True
        return max(start, horizon), False
