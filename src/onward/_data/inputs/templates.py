"""Jinja templates over a row's fields, in a sandbox. What a field holds is never run as a template."""

import json
import re
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import missing

from onward._data.inputs.limits import MAX_ROW_CHARS
from onward._data.inputs.source_row import BadRow, MissingField, SourceRow, Unsuited, fold
from onward._protocol.errors import UsageError

_MAX_POWER_BITS = 1 << 16  # beyond any number that Python would print
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_TOO_LONG = f"its text is longer than the limit of {MAX_ROW_CHARS >> 20} MiB"


class Template:
    def __init__(self, text: str, flag: str) -> None:
        self._flag = flag
        sandbox = _Sandbox()
        try:
            self._template = sandbox.from_string(text)
            self.names = frozenset(meta.find_undeclared_variables(sandbox.parse(text)))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{flag} is not a valid Jinja template: {error.message} (line {error.lineno}). "
                "Braces that are plain text go between {% raw %} and {% endraw %}."
            ) from None

    def render(self, source: SourceRow) -> str:
        pieces, chars = [], 0
        try:
            for piece in self._template.generate(self._variables(source)):
                pieces.append(piece)
                if (chars := chars + len(piece)) > MAX_ROW_CHARS:
                    raise OverflowError(_TOO_LONG)
            text = "".join(pieces)
            text.encode()  # a string literal can spell a lone surrogate
        except _Undefined as undefined:
            raise MissingField(str(undefined), self._flag) from None
        except jinja2.TemplateError as error:
            raise Unsuited(f"{self._flag} failed: {error}") from None
        except Exception as error:  # an expression can raise whatever Python can
            raise BadRow(f"{self._flag} failed: {error or type(error).__name__}") from None
        return text

    def _variables(self, source: SourceRow) -> dict[str, Any]:
        values = source.values
        if source.from_table:
            values = {name: _Cell(text) for name, text in values.items()}
            values |= {
                name: values[fold(name)] for name in self.names - values.keys() if fold(name) in values
            }
        return {"row": values, **values}  # `row["a name"]` reaches fields that are not identifiers


class _Cell(str):
    """A table's cell prints as it was written, but tests as the number or the truth value that it spells.

    Otherwise `{% if flag %}` would hold for the text `False`, and `flag == 1` never.
    """

    def _meaning(self) -> bool | float | str:
        word = self.strip().lower()
        if word in ("true", "false"):
            return word == "true"
        return float(word) if _NUMBER.fullmatch(word) else word

    def __bool__(self) -> bool:
        return bool(self._meaning())

    def __eq__(self, other: object) -> bool:
        return self._meaning() == other if isinstance(other, int | float) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _Undefined(Exception):
    """Holds the name of a field that the row lacks."""


class _StrictUndefined(jinja2.StrictUndefined):
    """Tells a field that is missing from any other undefined value, also inside a printed list."""

    def __init__(self, hint: str | None = None, obj: Any = missing, name: str | None = None, **rest: Any):
        if hint is None and obj is missing:
            hint, rest = name, {"exc": _Undefined}
        super().__init__(hint, obj, name, **rest)

    def __repr__(self) -> NoReturn:
        self._fail_with_undefined_error()


def _refuse_null(value: Any) -> Any:
    if value is None:
        raise ValueError('a field that it prints is null. To allow that, write {{ field or "" }}')
    return value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own is made for HTML, and escapes what a model should read as it is."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(undefined=_StrictUndefined, keep_trailing_newline=True, finalize=_refuse_null)
        self.filters["tojson"] = _to_json
        # A prompt that came out differently each time would look edited on every resume.
        del self.filters["random"], self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the field of that name, if there is one, and not the method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            if (
                isinstance(left, int)
                and isinstance(right, int)
                and left.bit_length() * right > _MAX_POWER_BITS
            ):
                raise OverflowError("a power is too large")
        else:
            for items, times in ((left, right), (right, left)):
                repeats = isinstance(items, str | list | tuple) and isinstance(times, int)
                if repeats and len(items) * times > MAX_ROW_CHARS:
                    raise OverflowError(_TOO_LONG)
        return super().call_binop(context, operator, left, right)
