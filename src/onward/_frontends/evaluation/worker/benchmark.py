"""One benchmark on one model. Each verb runs in a fork, so what it patches goes when it ends."""

import copy
import io
import json
import random
import shutil
import tempfile
import traceback
from pathlib import Path
from typing import Any

import numpy as np
from opencompass.openicl.icl_inferencer import CLPInferencer
from opencompass.registry import ICL_INFERENCERS
from opencompass.tasks import openicl_infer
from opencompass.utils import build_dataset_from_cfg, get_infer_output_path, model_abbr_from_cfg

from . import configuration, downloads, local_copies, models, retrieval, scoring
from .errors import UnusableError, describe
from .rows import Json
from .stub_model import StubModel
from .tape import Player, Recorder

_NEVER = 1 << 62


def warm_up(model: int) -> None:
    """Not in a fork, so that every fork finds these imports done."""
    scoring.load_metrics(configuration.current.benchmarks[model])


def check(model: int, number: int, limit: int | None, folder: str) -> None:
    """For a model that cannot be used, so that whatever else is missing is listed with it."""
    retrieval.check(_Benchmark(model, number, limit, folder).config["infer_cfg"]["retriever"])


def record(model: int, number: int, limit: int | None, folder: str) -> Json:
    benchmark, tape = _Benchmark(model, number, limit, folder), Recorder()
    predictions = benchmark.infer(tape)
    scoring.rehearse(benchmark.task(benchmark.folder), benchmark.dataset, predictions)
    stamp = Path(configuration.current.config["work_dir"]).name
    tape.save(benchmark.folder, benchmark.rows, seed=f"{stamp} {benchmark.config.get('abbr')}")
    generations = [call for call in tape.calls if hasattr(call, "sampling")]
    return {
        "rows": benchmark.rows,
        "longest_prompt": max(len(call.tokens) for call in tape.calls),
        "longest_row": max((len(c.tokens) + c.sampling.get("max_tokens", 0) for c in generations), default=0),
        "notes": benchmark.notes,
    }


def replay(model: int, number: int, limit: int | None, folder: str, score: bool) -> Json:
    benchmark = _Benchmark(model, number, limit, folder)
    tape = Player(benchmark.folder, benchmark.rows)
    predictions = benchmark.infer(tape)
    tape.check_played_out()
    for row, error in tape.failures.items():
        _mark_wrong(predictions[str(row)], error)
    work_dir = Path(configuration.current.config["work_dir"])
    draft = benchmark.folder / "predictions.json"
    draft.write_text(json.dumps(predictions, indent=4, ensure_ascii=False), encoding="utf-8")
    (final := benchmark.predictions_file(work_dir)).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(draft, final)
    return {
        "failed": len(tape.failures),
        "first_error": next((error["message"] for error in tape.failures.values()), None),
        "cut_off": len(tape.cut_off),
        "parts": scoring.score(benchmark.task(work_dir), benchmark.dataset) if score else {},
    }


class _Benchmark:
    def __init__(self, model: int, number: int, limit: int | None, folder: str) -> None:
        random.seed(0)  # some loaders shuffle, and both passes must see the same rows
        np.random.seed(0)
        self.model, self.folder = model, Path(folder)
        self.config = configuration.current.benchmarks[model][number]
        self.dataset = _load(self.config)
        self.notes = list(local_copies.shortfalls)
        splits, repeats = self.dataset.reader.dataset, self.config.get("n", 1)
        size = len(splits["test"]) // repeats
        if limit and limit < size:
            kept = [repeat * size + row for repeat in range(repeats) for row in range(limit)]
            splits["test"] = splits["test"].select(kept)
            self.notes.append(f"the first {limit:,} of {size:,} rows")
        self.rows = len(splits["test"])
        if not self.rows:
            raise UnusableError(f"Its data in {self.config.get('path')} has no rows.")

    def task(self, work_dir: Path) -> Any:
        return configuration.task(self.model, copy.deepcopy(self.config), str(work_dir))

    def predictions_file(self, work_dir: Path) -> Path:
        model = configuration.model(self.model)
        return Path(get_infer_output_path(model, self.config, str(work_dir / "predictions")))

    def infer(self, tape: Recorder | Player) -> Json:
        """Run OpenCompass's own task, a row at a time, and return its predictions."""
        shell, generation_defaults = models.shell(self.model)
        stub = StubModel(shell, generation_defaults, tape)
        CLPInferencer._get_cond_prob = staticmethod(stub.choice_probabilities)
        openicl_infer.build_dataset_from_cfg = lambda _: self.dataset
        retrieved = Path(configuration.current.config["work_dir"]) / "retrieved"
        openicl_infer.ICL_RETRIEVERS = retrieval.Retrievers(retrieved)
        with tempfile.TemporaryDirectory(dir=self.folder) as work_dir:
            task = self.task(Path(work_dir))
            # Each saving of progress goes over all rows so far, and the job's journal has it anyway.
            inferencer = task["datasets"][0][0]["infer_cfg"]["inferencer"]
            inferencer.update(batch_size=1, save_every=_NEVER)
            if ICL_INFERENCERS.get(inferencer["type"]) is CLPInferencer:  # it fails without a length
                task["models"][0]["max_seq_len"] = shell.max_seq_len
            openicl_infer.OpenICLInferTask(task).run(shell, model_abbr_from_cfg(task["models"][0]))
            predictions: Json = json.loads(self.predictions_file(Path(work_dir)).read_bytes())
        return predictions


def _load(config: Any) -> Any:
    try:
        return build_dataset_from_cfg(config)
    except UnusableError:
        raise
    except FileNotFoundError as error:
        if error.filename:
            raise UnusableError(
                f"{error.filename} is missing. {downloads.how_to_get(error.filename)}"
            ) from error
        raise
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        files = [
            each.name
            for frame in frames
            for each in frame.f_locals.values()
            if isinstance(each, io.TextIOWrapper)
        ]
        raise UnusableError(f"Cannot read {files[-1] if files else 'its data'}: {describe(error)}") from error


def _mark_wrong(prediction: Json, error: Json) -> None:
    """A failed row stays in the denominator, and must not be right by luck."""
    prediction["error"] = error
    if "choices" in prediction:
        wrong = prediction["pred_label"] = int(prediction.get("gold") == 0)
        prediction["prediction"] = [float(place == wrong) for place in range(len(prediction["prediction"]))]
    elif any(key.startswith("label: ") for key in prediction):
        prediction["prediction"] = ""
