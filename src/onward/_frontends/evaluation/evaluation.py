"""The stages of an evaluation: prepare, answer, score, summarise."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from onward._data.inputs.formats import short_name
from onward._data.outputs.replacing import replacing
from onward._frontends.evaluation import answering, scores
from onward._frontends.evaluation.flags import Flags
from onward._frontends.evaluation.folder import RunFolder
from onward._frontends.evaluation.opencompass import OpenCompass, Order, Reply
from onward._frontends.evaluation.planning import plan_job
from onward._frontends.evaluation.replies import Listing, Needs, Recorded, Replayed, Summary
from onward._frontends.evaluation.subjects import Benchmark, Model, problem_lines
from onward._protocol.errors import OnwardError, UsageError
from onward._protocol.notices import Notify
from onward._views.progress import say
from onward._views.words import counted

_PROGRESS_INTERVAL_S = 20.0


@dataclass
class Evaluation:
    """A fault of one benchmark or model ends up in its `problem`, and the others go on."""

    flags: Flags
    folder: RunFolder
    opencompass: OpenCompass
    models: list[Model] = field(default_factory=list)

    def settle(self) -> None:
        folder = self.folder
        arguments = {"folder": str(folder.path), "saved_as": str(folder.config)}
        order = Order("configuration.settle", arguments | {"max_seq_len": self.flags.max_seq_len})
        for number, listing in enumerate(value_of(self.opencompass.set_up(order), list[Listing])):
            if any(model.name == listing.name for model in self.models):
                raise OnwardError(f"Two models are named {listing.name}. Give each its own `abbr`.")
            benchmarks = [
                Benchmark(place, name, folder.scratch / f"{number}-{place}")
                for place, name in enumerate(listing.benchmarks)
            ]
            self.models.append(Model(number, listing.name, benchmarks))

    def prepare(self, model: Model) -> None:
        say(f"Preparing {counted(len(model.benchmarks), 'benchmark')} for {model.name}.")
        needs = self.opencompass.ask(Order("models.needs", {"model": model.number}))
        model.problem = needs.error
        self.opencompass.ask(Order("benchmark.warm_up", {"model": model.number}))
        verb = "benchmark.check" if model.problem else "benchmark.record"
        for benchmark, reply in self._each(verb, model, model.benchmarks, "infer"):
            benchmark.recorded = msgspec.convert(reply.value, Recorded | None)
        if recorded := [each.recorded for each in model.sound if each.recorded]:
            try:
                model.plan = plan_job(
                    value_of(needs, Needs), recorded, self.flags.job, self.folder.job(model.name)
                )
            except UsageError:
                raise
            except OnwardError as error:
                model.problem = str(error)

    def answer(self, model: Model, alert: Notify) -> None:
        if model.plan is None:
            return
        try:
            if self.flags.mode == "eval":
                answering.recall(model.plan, model.sound)
            elif error := answering.answer(model.plan, model.sound, alert):
                model.problem = str(error)
        except OnwardError as error:
            model.problem = str(error)

    def score(self, model: Model) -> None:
        """In `-m infer`, only predictions are written. Nothing of an earlier command outlives this."""
        folder, scoring = self.folder, self.flags.mode != "infer"
        for benchmark in model.benchmarks:
            for file in (folder.predictions, folder.results, folder.coverage):
                file(model.name, benchmark.name).unlink(missing_ok=True)
        (folder.job(model.name) / "scores.json").unlink(missing_ok=True)
        answered = [each for each in model.sound if each.answers.exists()]
        for benchmark, reply in self._each("benchmark.replay", model, answered, "eval", score=scoring):
            if benchmark.recorded and not reply.error:
                coverage = scores.coverage_of(benchmark.recorded, value_of(reply, Replayed))
                _write(folder.coverage(model.name, benchmark.name), msgspec.json.encode(coverage))
        for benchmark in model.benchmarks if scoring else ():
            if problem := benchmark.problem or (None if benchmark in answered else model.problem):
                _write(folder.results(model.name, benchmark.name), json.dumps({"error": problem}).encode())

    def failed_rows(self) -> list[str]:
        return [
            f"{name} on {model.name}: {each.failed:,} of {counted(each.rows, 'row')} failed, and count as "
            f"wrong. The first: {each.first_error}"
            for model in self.models
            for name, each in self._coverages(model).items()
            if each.failed
        ]

    def summarise(self) -> str:
        """Write OpenCompass's summary and the scores beside it. Return their table."""
        folder = self.folder
        order = Order("summary.write", {"stamp": folder.stamp}, folder.path / "logs" / "summary.out")
        summary, found = value_of(self.opencompass.ask(order), Summary), []
        for model in self.models:
            own = scores.scores_of(
                model.name, summary.scores[model.name], self._coverages(model), summary.groups
            )
            if (folder.job(model.name) / "journal").is_dir():
                _write(folder.job(model.name) / "scores.json", msgspec.json.format(msgspec.json.encode(own)))
            found += own
        _write(folder.summary("scores", "csv"), scores.as_csv(found).encode())
        lines = [" ".join(line.split()) for line in problem_lines(self.models) + self.failed_rows()]
        for file in (folder.summary("summary", "txt"), folder.summary("summary", "md")) if lines else ():
            with file.open("a", encoding="utf-8") as text:
                text.write("\nNot scored, or not in full:\n\n" + "".join(f"- {line}\n" for line in lines))
        return scores.as_table(found, summary.groups) if found else ""

    def _coverages(self, model: Model) -> dict[str, scores.Coverage]:
        files = {each.name: self.folder.coverage(model.name, each.name) for each in model.benchmarks}
        return {name: found for name, file in files.items() if (found := scores.read_coverage(file))}

    def _each(
        self, verb: str, model: Model, benchmarks: list[Benchmark], stage: str, **more: Any
    ) -> Iterator[tuple[Benchmark, Reply]]:
        orders = []
        for each in benchmarks:
            each.scratch.mkdir(exist_ok=True)
            which = {"model": model.number, "number": each.number, "limit": self.flags.limit}
            log = self.folder.log(stage, model.name, each.name)
            orders.append(Order(verb, which | {"folder": str(each.scratch)} | more, log))
        said_at, left = time.monotonic(), dict(enumerate(benchmarks))
        for place, reply in self.opencompass.ask_all(orders):
            benchmark = left.pop(place)
            benchmark.problem = reply.error
            yield benchmark, reply
            if left and time.monotonic() - said_at > _PROGRESS_INTERVAL_S:
                said_at, oldest = time.monotonic(), orders[min(left)].log or self.folder.path
                say(f"{len(orders) - len(left)} of {len(orders)} done. At work: {short_name(oldest)}")


def value_of(reply: Reply, kind: Any) -> Any:
    if reply.error:
        raise OnwardError(reply.error)
    return msgspec.convert(reply.value, kind)


def _write(file: Path, data: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as draft:
        draft.write(data)
