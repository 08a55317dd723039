"""Whatever is done to an input between runs, each row gets the answer to its own request."""

import random
from collections import Counter

import pytest
from msgspec import Raw
from msgspec.structs import replace

from onward._job.matching import Matcher
from onward._journal import entries
from onward._journal.folder import JobFolder
from onward._journal.history import History, Outline
from onward._journal.writer import Writer
from onward._protocol.results import Choice, FinishedRow, Outcome
from onward._protocol.rows import InputRow
from onward._views.report.reading import read_journal
from tests.journal.test_journal import SETTINGS


def rows_of(items):
    """Each is an id and a prompt."""
    return [
        InputRow(
            row, hash((prompt, 7)) % 2**47 + 1 << 16, b'{"id":%d}' % id, f"line {row}", Outcome(), prompt + 1
        )
        for row, (id, prompt) in enumerate(items)
    ]


class Runs:
    def __init__(self, path):
        (folder := JobFolder(path)).journal.mkdir(parents=True)
        self.folder, self.asked = folder, 0

    def run(self, rows, answers=lambda row: True, batch=7):
        """Return the comparison. An answer is its prompt and a serial number."""
        writer = Writer(history := History(self.folder), SETTINGS)
        matcher = Matcher(history, writer.append)
        for start in range(0, len(rows), batch):
            matcher.match(rows[start : start + batch])
        for row in rows:
            if row.row not in history.index and answers(row):
                self.asked += 1
                outcome = Outcome(choices=(Choice(f"{row.check - 1} {self.asked}", "stop"),))
                writer.append(FinishedRow(row.row, row.fingerprint, Raw(row.fields), outcome, 1, row.check))
        writer.append(entries.Counted(len(rows)))
        writer.close()
        return matcher.comparison(len(rows))

    def output(self):
        history = History(self.folder)
        finished = history.read(history.index.finished_rows(history.total))
        return {row.row: (bytes(row.fields), row.outcome.response) for row in finished}


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "job")


def edited(items, chance, ids):
    items = list(items)
    for _ in range(chance.randrange(4)):
        place = chance.randrange(len(items))
        match chance.randrange(6):
            case 0:
                chance.shuffle(items)
            case 1:
                items[place:place] = [(next(ids), chance.randrange(40)) for _ in range(chance.randrange(9))]
            case 2:
                del items[max(1, place) : place + chance.randrange(9)]
            case 3:
                items[place] = items[place][0], chance.randrange(40)
            case 4:
                items[place] = next(ids), items[place][1]
            case 5:
                items.insert(chance.randrange(len(items)), items[place])
    return items


@pytest.mark.parametrize("seed", range(40))
def test_no_answer_is_lost_misplaced_or_used_twice(runs, monkeypatch, seed):
    monkeypatch.setattr("onward._journal.writer._CHECKPOINT_BYTES", 1500)
    chance, ids = random.Random(seed), iter(range(10**6))
    items, most = [(next(ids), chance.randrange(40)) for _ in range(30)], Counter()
    for _ in range(6):
        if seed % 2 and chance.random() < 0.5:  # a run that is killed part of the way through
            runs.run(rows_of(edited(items, chance, ids))[:20], answers=lambda row: False)
        rows, before = rows_of(items := edited(items, chance, ids)), runs.asked
        comparison, output = runs.run(rows), runs.output()
        assert [(fields, int(text.split()[0])) for fields, text in output.values()] == [
            (row.fields, prompt) for row, (_, prompt) in zip(rows, items, strict=True)
        ]
        assert len({text for _, text in output.values()}) == len(items)
        most |= Counter(prompt for _, prompt in items)
        # After a killed run, a duplicate may be known as one that has no answer yet.
        assert runs.asked == most.total() or (seed % 2 and runs.asked <= most.total() + 4)
        assert comparison.kept == len(items) - (runs.asked - before)
        assert Outline(runs.folder).status() == History(runs.folder).status()
        shown = {each.row: each.result for each in read_journal(Outline(runs.folder))[1].sample}
        assert shown == {row: text for row, (_, text) in output.items()}


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ([0, 1, 2, 3], "4 kept, 0 new, 0 changed"),
        ([9, 0, 1, 2, 3], "4 kept, 1 new, 0 changed"),
        ([3, 1, 0, 2], "4 kept, 0 new, 0 changed"),
        ([0, 9, 2, 3], "3 kept, 0 new, 1 changed"),
        ([8, 0, 1, 9, 3], "3 kept, 1 new, 1 changed"),
        ([1, 2, 3, 9], "3 kept, 1 new, 0 changed"),
    ],
)
def test_a_changed_row_is_told_from_a_new_one(runs, prompts, expected):
    runs.run(rows_of((prompt, prompt) for prompt in range(4)))
    assert str(runs.run(rows_of((prompt, prompt) for prompt in prompts))) == expected


def test_identical_requests_keep_their_own_samples_even_when_half_done(runs):
    items = [(id, 5) for id in range(12)]
    runs.run(rows_of(items), answers=lambda row: row.row % 3)
    before = dict(runs.output().values())
    for order in (items, items[::-1], items[4:]):
        runs.run(rows_of(order), answers=lambda row: False)
        assert dict(runs.output().values()).items() <= before.items()
        assert len(runs.output()) == sum(id % 3 > 0 for id, _ in order)


def test_two_requests_with_one_fingerprint_are_not_confused(runs):
    (first,), (second,) = rows_of([(0, 0)]), rows_of([(1, 1)])
    runs.run([first])
    assert runs.run([replace(second, fingerprint=first.fingerprint)]).kept == 0
    assert runs.output() == {0: (second.fields, "1 2")}


def test_a_lost_move_gives_no_row_anothers_answer(runs):
    runs.run(rows_of((id, id) for id in range(20)))
    runs.run(rows := rows_of((id, id) for id in range(25, -1, -1)), answers=lambda row: False)
    segment = runs.folder.segment(2)
    segment.write_bytes(segment.read_bytes().replace(b'"moved"', b'"mover"', 1))
    runs.run(rows)
    assert [text.split()[0] for _, text in runs.output().values()] == [str(id) for id in range(25, -1, -1)]
