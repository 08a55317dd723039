"""Lets files under data/ stand in for the four benchmarks that OpenCompass only takes from the hub."""

import json
from pathlib import Path
from typing import Any

import datasets

from .downloads import data_folder
from .errors import UnusableError, describe

_FOLDERS = {"L4NLP/LEval": "LEval", "civil_comments": "civil_comments", "csebuetnlp/xlsum": "xlsum"}
_LAYOUTS = {
    "LEval": "<subset>.jsonl",
    "civil_comments": "train.jsonl and test.jsonl",
    "xlsum": "<language>_val.jsonl",
}
_COMMENTS_SCORED = 10_000

_own_load_dataset = datasets.load_dataset
_own_select = datasets.Dataset.select

shortfalls: list[str] = []  # how the copy that this fork has read falls short of the benchmark


def install() -> None:
    datasets.load_dataset = _load_dataset


def _load_dataset(path: str, name: str | None = None, *arguments: Any, **keywords: Any) -> Any:
    if Path(path).name == "Longbench" and (Path(path) / "data").is_dir():
        return _splits(test=_read(_find(Path(path) / "data", f"{name}.jsonl")))
    if path not in _FOLDERS:
        return _own_load_dataset(path, name, *arguments, **keywords)
    folder = data_folder() / _FOLDERS[path]
    if not folder.is_dir():
        try:
            return _own_load_dataset(path, name, *arguments, **keywords)
        except Exception as error:
            print(describe(error))
            raise UnusableError(
                f"The hub did not serve the data set {path}. "
                f"Put a copy in {folder}/, as {_LAYOUTS[folder.name]}."
            ) from error
    if folder.name == "LEval":
        return _splits(test=_read(_find(folder, f"{name}.jsonl")))
    if folder.name == "xlsum":
        return _splits(validation=_language(folder, str(name)))
    return _comments(folder, keywords["split"])


def _language(folder: Path, language: str) -> Any:
    present = sorted(folder.rglob("*_val.jsonl")) or [_find(folder, f"{language}_val.jsonl")]
    if own := [file for file in present if file.name == f"{language}_val.jsonl"]:
        return _read(own[0]).select_columns(["text", "summary"])
    shortfalls[:] = [f"the local copy has only {len(present)} of the languages"]
    columns = dict.fromkeys(("text", "summary"), datasets.Value("string"))
    return datasets.Dataset.from_dict({name: [] for name in columns}, datasets.Features(columns))


def _comments(folder: Path, split: str) -> Any:
    comments = _read(_find(folder, f"{split}.jsonl"))
    if split == "test" and len(comments) < _COMMENTS_SCORED:
        shortfalls.append(f"the local copy has {len(comments):,} of the {_COMMENTS_SCORED:,} rows")
        datasets.Dataset.select = _select_at_most_all  # the loader asks for 10,000
    return comments


def _select_at_most_all(self: Any, indices: Any, *arguments: Any, **keywords: Any) -> Any:
    return _own_select(self, [index for index in indices if index < len(self)], *arguments, **keywords)


def _splits(**splits: Any) -> Any:
    return datasets.DatasetDict(splits)


def _find(folder: Path, name: str) -> Path:
    if found := sorted(folder.rglob(name)):
        return found[0]
    raise UnusableError(f"The local copy in {folder}/ has no {name}. Add it from the benchmark's own files.")


def _read(file: Path) -> Any:
    rows = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    rows.append(dict(**json.loads(text)))
            except (ValueError, TypeError) as error:
                cause = "is not UTF-8" if isinstance(error, UnicodeError) else "is not one JSON object"
                raise UnusableError(f"{file} line {number} {cause}. Mend it, or copy it again.") from error
    if not rows:
        raise UnusableError(f"{file} is empty. Copy it again.")
    return datasets.Dataset.from_list(rows)
