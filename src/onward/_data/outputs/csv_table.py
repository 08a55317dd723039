"""Records as a CSV file that is safe and pleasant to open in a spreadsheet."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import msgspec

from onward._data.outputs.columns import check_width, in_order
from onward._data.outputs.details import DETAILS
from onward._data.outputs.records import Layout
from onward._protocol.results import FinishedRow

_SUMMARY = ("row", "status", "finish_reason", "prompt_tokens", "completion_tokens", "attempts")
_FORMULA = re.compile("[\t\r]|\\s*[=+\\-@\uff1d\uff0b\uff0d\uff20]")  # Excel takes the full-width signs too
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_MAX_NUMBER_CHARS = 400  # keeps the pattern's backtracking short


def write_csv(file: BinaryIO, rows: Callable[[], Iterable[FinishedRow]], layout: Layout) -> None:
    seen: dict[str, None] = {}
    is_ascii, details = True, set[str]()
    for row in rows():
        record = layout.record(row)
        seen.update(dict.fromkeys(record))
        check_width(len(seen))
        is_ascii = is_ascii and msgspec.json.encode(record).isascii()
        details.update(record[layout.summary])
    summary = [*_SUMMARY, "error_code", "error_message", *filter(details.__contains__, DETAILS)]
    names = in_order(seen, layout)[:-1]
    if not is_ascii:
        file.write(codecs.BOM_UTF8)  # without it, Excel assumes the local code page
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(map(_cell, [*names, *(f"{layout.summary}.{name}" for name in summary)]))
    for row in rows():
        record = layout.record(row)
        about = record[layout.summary]
        about |= {f"error_{key}": value for key, value in (about["error"] or {}).items()}
        writer.writerow(map(_cell, [*map(record.get, names), *map(about.get, summary)]))


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        return msgspec.json.encode(value).decode()
    text = value.replace("\0", "\ufffd")  # spreadsheets drop it, which could uncover a formula
    if _FORMULA.match(text) and not (len(text) <= _MAX_NUMBER_CHARS and _NUMBER.fullmatch(text)):
        return f"'{text}"
    return text
