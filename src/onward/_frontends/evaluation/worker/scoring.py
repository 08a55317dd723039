"""OpenCompass's scorers: tried before the job, run after it, and asked how much their rows vary."""

import contextlib
import functools
import math
import os
import zlib
from pathlib import Path
from typing import Any

import evaluate
from opencompass.openicl import icl_evaluator
from opencompass.registry import ICL_EVALUATORS
from opencompass.tasks import openicl_eval

from .errors import UnusableError, describe
from .rows import Json

_REHEARSED_ROWS = 2
_GROUPS = 32  # enough for a variance, and few enough to score each one alone

Parts = dict[str, list[tuple[float, int]]]  # by metric: each part's score, and how many rows it has

evaluate.load = functools.cache(functools.partial(evaluate.load, keep_in_memory=True))  # each load is slow


def load_metrics(datasets: list[Any]) -> None:
    """Those that ship with OpenCompass, and so need no network."""
    kinds = {
        ICL_EVALUATORS.get(each.get("eval_cfg", {}).get("evaluator", {}).get("type", "")) for each in datasets
    }
    for kind in kinds & {icl_evaluator.AccEvaluator, icl_evaluator.RougeEvaluator}:
        with contextlib.suppress(Exception):  # the rehearsal will say what is wrong
            evaluate.load(str(Path(icl_evaluator.__file__).with_name("hf_metrics") / f"{kind().metric}.py"))


def rehearse(config: Any, dataset: Any, predictions: Json) -> None:
    """Score two placeholders. Only what is missing counts, since a scorer may well choke on them."""
    settings = config["datasets"][0][0]
    passed = (
        Path(os.environ["ONWARD_EVAL_SCRATCH"])
        / f"scorer-{zlib.crc32(repr(settings.get('eval_cfg')).encode())}"
    )
    if passed.exists() or _has_judge(settings):
        return
    task, rows = (
        _task(config),
        [predictions[str(row)] for row in range(min(_REHEARSED_ROWS, len(predictions)))],
    )
    try:
        answers = task._process_predictions([row.get("prediction") for row in rows])
        _score_part(task, answers, dataset.test, rows, range(len(rows)))
    except Exception as error:
        if isinstance(error, ImportError | OSError) or type(error) is LookupError:  # the last is NLTK's
            advice = "Install or copy that into OpenCompass's environment."
            raise UnusableError(f"Its scorer lacks something ({describe(error)}). {advice}") from error
    passed.touch()


def score(config: Any, dataset: Any) -> Parts:
    """Write the results file. Return the parts of each metric that is a mean over rows."""
    task, seen = _task(config), []
    own = task._evaluate_predictions

    def keep(*arguments: Any) -> Any:
        seen.extend([*arguments, result := own(*arguments)])
        return result

    openicl_eval.build_dataset_from_cfg = lambda _: dataset
    task._evaluate_predictions = keep
    try:
        task.run()
    except Exception as error:
        raise UnusableError(f"Its scorer failed: {describe(error)}") from error
    if not seen:
        return {}
    *inputs, result = seen
    if "error" in result:
        raise UnusableError(f"Its scorer failed: {result['error']}")
    try:
        return _parts(_task(config), *inputs, result=result)
    except Exception as error:  # not every metric is defined on a few rows
        print(f"No interval: {describe(error)}")
        return {}


def _task(config: Any) -> Any:
    task = openicl_eval.OpenICLEvalTask(config)
    task.model_cfg, task.dataset_cfg = task.model_cfgs[0], task.dataset_cfgs[0][0]
    task.eval_cfg = task.dataset_cfg.get("eval_cfg")
    task.output_column = task.dataset_cfg["reader_cfg"]["output_column"]
    return task


def _parts(task: Any, answers: Any = None, test: Any = None, rows: Any = None, *, result: Json) -> Parts:
    scores = {name: value for name, value in result.items() if isinstance(value, int | float)}
    kind = ICL_EVALUATORS.get(task.eval_cfg["evaluator"]["type"])
    if task.dataset_cfg.get("n", 1) > 1:  # the repeats of a row are not independent
        return {}
    if kind is icl_evaluator.AccEvaluator:
        marks = [
            str(answer) == str(gold) for answer, gold in zip(answers, test[task.output_column], strict=True)
        ]
    else:
        details = result.get("details")
        marks = [_mark(each) for each in details] if isinstance(details, list) else []
    by_row = [(100.0 * mark, 1) for mark in marks]
    found = {
        name: by_row for name, value in scores.items() if len(by_row) == len(rows) and _is_mean(value, by_row)
    }
    if found or _has_judge(task.dataset_cfg):
        return found
    groups = [range(first, len(rows), _GROUPS) for first in range(min(_GROUPS, len(rows)))]
    results = [(_score_part(task, answers, test, rows, group), len(group)) for group in groups]
    parts = {
        name: [(float(part[name]), size) for part, size in results]
        for name in scores
        if name in results[0][0]
    }
    estimates_mean = kind is icl_evaluator.RougeEvaluator  # by the median of a bootstrap
    return {name: each for name, each in parts.items() if estimates_mean or _is_mean(scores[name], each)}


def _score_part(task: Any, answers: list[Any], test: Any, rows: list[Json], places: range) -> Any:
    task.dump_details = False
    task.dataset_cfg.update(n=1, k=1)
    return task._evaluate_predictions(
        [answers[p] for p in places], test.select(places), [rows[p] for p in places]
    )


def _mark(detail: Json) -> bool:
    return detail.get("correct", detail.get("is_correct")) in (True, [True])


def _is_mean(value: float, parts: list[tuple[float, int]]) -> bool:
    mean = math.fsum(part * size for part, size in parts) / sum(size for _, size in parts)
    return math.isclose(mean, value, abs_tol=1e-6)


def _has_judge(settings: Any) -> bool:
    """Such a scorer asks another model, so it is run no more often than OpenCompass would."""
    return "judge" in repr(settings.get("eval_cfg")).lower()
