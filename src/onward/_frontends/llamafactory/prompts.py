"""From the flags to the rows that are sent."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onward._data.inputs.source_row import BadRow
from onward._frontends.llamafactory.catalog import Entry, read_entries, read_rows
from onward._frontends.llamafactory.encoding import Encoder, kept_lengths
from onward._frontends.llamafactory.examples import Dropped, Example, example_of
from onward._frontends.llamafactory.flags import Flags, names_in
from onward._frontends.llamafactory.tally import Fate, Tally
from onward._frontends.scripts.images import image_of, open_picture
from onward._frontends.scripts.requests import SEED_RANGE, adapter_of, sampling_of
from onward._protocol.errors import UsageError
from onward._protocol.paths import expand_home
from onward._protocol.requests import Image, Request, Sampling
from onward._protocol.results import ErrorCode, Outcome, RowError
from onward._views.progress import say


@dataclass(frozen=True)
class Row:
    where: str
    prompt: str
    label: str
    work: Request | Outcome  # an outcome if it cannot be sent


def read_examples(flags: Flags, tally: Tally) -> list[Example]:
    entries = read_entries(flags.dataset_dir, names_in(flags.dataset))
    return [example for name, entry in entries.items() for example in _examples(name, entry, flags, tally)]


def _examples(name: str, entry: Entry, flags: Flags, tally: Tally) -> Iterator[Example]:
    folder, rows = Path(expand_home(flags.dataset_dir)).absolute(), 0
    unseen = entry.own_columns()
    for row in read_rows(entry, folder, flags.max_samples, flags.seed or 0):
        rows += 1
        unseen = [column for column in unseen if not row.has(column)]
        try:
            example = example_of(row, entry, folder)
        except BadRow as error:
            tally.add(Fate.DROPPED if isinstance(error, Dropped) else Fate.UNUSABLE, f"{row.where}: {error}")
            continue
        for fate, turn in zip((Fate.NO_QUESTION, Fate.NO_LABEL), example.turns[-2:], strict=True):
            if not turn.content:
                tally.add(fate, row.where)
        yield example
    if not rows:
        say(f"The data set {name} has no rows.")
    elif unseen:
        say(f"No row of {name} has `{unseen[0]}`, which `columns` names in dataset_info.json.")


def sampling_for(flags: Flags) -> Sampling:
    try:
        return sampling_of(
            max_tokens=flags.max_new_tokens,
            temperature=flags.temperature,
            top_p=flags.top_p or 1.0,
            top_k=flags.top_k,
            repetition_penalty=flags.repetition_penalty or 1.0,
            skip_special_tokens=flags.skip_special_tokens,
            seed=None if flags.seed in (None, -1) else int(flags.seed or 0) % SEED_RANGE,
        )
    except ValueError as error:
        raise UsageError(str(error).replace("$.", "--")) from None


def rows_of(
    examples: list[Example], encoder: Encoder, sampling: Sampling, flags: Flags, tally: Tally
) -> Iterator[Row]:
    adapter = next(map(adapter_of, names_in(flags.adapter_name_or_path)), None)
    for example in examples:
        try:
            ids = _cut(example.where, *encoder.encode(example), flags.cutoff_len, tally)
        except BadRow as error:
            tally.add(Fate.UNUSABLE, f"{example.where}: {error}")
            continue
        prompt, label = (
            encoder.tokenizer.decode(each, skip_special_tokens=flags.skip_special_tokens) for each in ids
        )
        work: Request | Outcome
        try:
            images = tuple(_image(source, encoder) for source in example.images)
            work = Request(row=0, sampling=sampling, prompt_ids=tuple(ids[0]), images=images, adapter=adapter)
        except RowError as error:
            work = error.outcome
        yield Row(example.where, prompt, label, work)


def _cut(where: str, prompt: list[int], label: list[int], cutoff: int, tally: Tally) -> tuple[list[int], ...]:
    lengths = kept_lengths(len(prompt), len(label), cutoff)
    for fate, whole, kept in zip((Fate.PROMPT_CUT, Fate.LABEL_CUT), (prompt, label), lengths, strict=True):
        if kept < len(whole):
            tally.add(fate, f"{where}: {kept:,} of {len(whole):,} tokens are kept")
    return prompt[: lengths[0]], label[: lengths[1]]


def _image(source: str, encoder: Encoder) -> Image:
    try:
        return image_of(encoder.fit(open_picture(source)))
    except Exception as error:  # Pillow's decoders raise nearly anything on damaged files
        cause = getattr(error, "strerror", None) or error
        raise RowError(ErrorCode.BAD_IMAGE, f"image {source[:200]}: {cause}") from None
