"""The models and benchmarks of an evaluation, and how far each has come."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from onward._frontends.evaluation.replies import Recorded
from onward._preflight.plan import Plan

_NAMED_BENCHMARKS = 4


@dataclass
class Benchmark:
    number: int
    name: str
    scratch: Path
    recorded: Recorded | None = None
    problem: str | None = None  # why it has no score

    @property
    def requests(self) -> Path:
        return self.scratch / "requests.jsonl"

    @property
    def answers(self) -> Path:
        """One outcome for each request."""
        return self.scratch / "answers.jsonl"


@dataclass
class Model:
    number: int
    name: str
    benchmarks: list[Benchmark] = field(default_factory=list)
    plan: Plan | None = None
    problem: str | None = None  # why its job cannot run, or did not end

    @property
    def sound(self) -> list[Benchmark]:
        return [each for each in self.benchmarks if each.recorded and not each.problem]


def problem_lines(models: Iterable[Model]) -> list[str]:
    """What is wrong with each model and benchmark. One that many share is said once."""
    lines: list[str] = []
    for model in models:
        lines += [f"{model.name}: {model.problem}"] if model.problem else []
        sharing: defaultdict[str, list[str]] = defaultdict(list)
        for benchmark in model.benchmarks:
            if benchmark.problem:
                sharing[benchmark.problem].append(benchmark.name)
        lines += (f"{_listed(names)} on {model.name}: {problem}" for problem, names in sharing.items())
    return lines


def _listed(names: list[str]) -> str:
    if len(names) <= _NAMED_BENCHMARKS:
        return ", ".join(names)
    return f"{', '.join(names[: _NAMED_BENCHMARKS - 1])} and {len(names) - _NAMED_BENCHMARKS + 1} more"
