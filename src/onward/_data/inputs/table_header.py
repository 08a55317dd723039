"""Find a table's separator and its header, which may have a title or notes above it."""

import re
from itertools import islice
from statistics import median_low

from msgspec import Struct

from onward._data.inputs.decoding import split_lines
from onward._data.inputs.source_row import fold
from onward._data.inputs.table_records import NO_SEPARATOR, Record, Records

_SAMPLE_RECORDS = 60
_MAX_TITLE_RECORDS = 20
_MAX_NAME_CHARS = 80  # longer cells are taken for data
_KNOWN_NAMES = {"prompt", "messages", "instruction", "conversations", "custom_id"}
_EXCEL_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


class Header(Struct, frozen=True):
    line: int
    separator: str
    spaced: bool  # each separator is followed by a space


def find_header(head: str, usual_separator: str) -> Header | None:
    """None if the file has nothing in it."""
    hint = _EXCEL_HINT.match(head)
    separators = [hint[1]] if hint else list(dict.fromkeys([usual_separator, ",", ";", "\t", "|"]))
    candidates = []
    for preference, separator in enumerate(separators):
        sample = islice(Records(split_lines([head]), separator, spaced=True), bool(hint), _SAMPLE_RECORDS)
        records = [record for record in sample if not record.is_blank and not record.text.startswith("```")]
        for index, record in enumerate(records[:_MAX_TITLE_RECORDS]):
            if (rank := _rank(records, index)) is not None:
                candidates.append(((rank, record.line, -len(record.cells), preference), separator, record))
    if not candidates:
        return None
    _, separator, record = min(candidates, key=lambda candidate: candidate[0])
    if len(record.cells) < 2:
        return Header(record.line, NO_SEPARATOR, spaced=False)
    return Header(
        record.line, separator, spaced=f"{separator} " in record.text and _all_spaced(record, separator)
    )


def _all_spaced(record: Record, separator: str) -> bool:
    return record.text.count(f"{separator} ") >= _filled(record) - 1


def _rank(records: list[Record], index: int) -> int | None:
    """How good a header this record makes; lower is better."""
    record = records[index]
    known = any(fold(cell) in _KNOWN_NAMES for cell in record.cells)
    if index == 0:
        return 0 if known else 2 if _heads_columns(record, records[1:]) else 4
    if not _has_only_names(record) or _is_sentence_under_a_name(record, records[0]):
        return None
    if known and _follows_a_gap(records, index) and not _follows_a_gap(records, index + 1):
        return 1
    if _heads_columns(record, records[index + 1 :]):
        return 2
    return 3 if known and all(_filled(other) == 1 for other in records[: index + 1]) else None


def _follows_a_gap(records: list[Record], index: int) -> bool:
    above = records[index - 1]
    return index < len(records) and records[index].line > above.line + len(above.text.splitlines())


def _is_sentence_under_a_name(record: Record, first: Record) -> bool:
    """In a table of one column, commas may well come without quotes."""
    return first.text.strip().isidentifier() and ", " in record.text


def _filled(record: Record) -> int:
    return sum(1 for cell in record.cells if cell.strip())


def _has_only_names(record: Record) -> bool:
    return not any(len(cell) > _MAX_NAME_CHARS or _NUMBER.fullmatch(cell.strip()) for cell in record.cells)


def _heads_columns(record: Record, below: list[Record]) -> bool:
    """A title is either narrower than the table or, from a spreadsheet, padded with empty cells."""
    if len(record.cells) < 2 or not below:
        return False
    as_wide = sum(len(other.cells) == len(record.cells) for other in below)
    unnamed_index = not record.cells[0].strip()  # as pandas writes it
    return as_wide > len(below) / 2 and _filled(record) + unnamed_index >= median_low(map(_filled, below))
