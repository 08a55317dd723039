"""`onward eval` against real OpenCompass: the time of the whole command, and whether the answers are equal.

Both get the same config, and so the same model and number type, and the same cores. OpenCompass runs with
--debug, which is its fastest way: one process, which loads the model once. It runs at each of
--batch-sizes, and the best time counts. Answers are compared at batch size 1, since its scores depend on
the batch.

A finished run is kept in --keep and is not repeated, so more batch sizes can be added later.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from onward._frontends.evaluation.environment import child_variables, opencompass_python

PERPLEXITY = (  # of the 24, without commonsenseqa_ppl, whose time is its retriever's
    "SuperGLUE_COPA_ppl piqa_ppl siqa_ppl mmlu_ppl SuperGLUE_MultiRC_ppl race_ppl obqa_ppl "
    "SuperGLUE_BoolQ_ppl SuperGLUE_AX_b_ppl SuperGLUE_AX_g_ppl storycloze_ppl"
)
CONFIG = """\
from mmengine.config import read_base
from opencompass.models import HuggingFaceBaseModel

with read_base():
{imports}

datasets = sum((value for name, value in locals().items() if name.endswith("_datasets")), [])
datasets = [each for each in datasets if any(part in each["abbr"] for part in {only})]
for each in datasets:
    each["reader_cfg"]["test_range"] = {rows!r}
    if each["infer_cfg"]["inferencer"].get("max_out_len", 0) > {out}:
        each["infer_cfg"]["inferencer"]["max_out_len"] = {out}
models = [dict(type=HuggingFaceBaseModel, abbr="model", path={model!r}, batch_size={batch},
               max_out_len={out}, max_seq_len={context}, run_cfg=dict(num_gpus={gpus}),
               model_kwargs=dict(torch_dtype="torch.{dtype}"))]
"""


def config_for(args: argparse.Namespace, batch_size: int) -> str:
    (package,) = Path(args.python).parents[1].glob("lib/*/site-packages/opencompass")
    files = [next((package / "configs" / "datasets").rglob(f"{name}.py")) for name in args.datasets]
    modules = [".".join(file.relative_to(package.parent).with_suffix("").parts) for file in files]
    return CONFIG.format(
        imports="\n".join(f"    from {module} import *" for module in modules),
        only=args.only,
        rows=f"[:{args.limit or ''}]",
        model=args.model,
        batch=batch_size,
        out=args.max_out_len,
        context=args.max_seq_len,
        dtype=args.dtype,
        gpus=args.gpus,
    )


def seconds_to_end(process: subprocess.Popen, limit_s: float) -> float:
    """Time for which the whole comparison is suspended does not count."""
    seconds, looked_at = 0.0, time.monotonic()
    while process.poll() is None and seconds < limit_s:
        time.sleep(0.05)
        seconds += min(1.0, (tick_s := time.monotonic() - looked_at))
        looked_at += tick_s
    process.kill()
    return seconds


def seconds_of(name: str, command: list[str], config: str, args: argparse.Namespace) -> float:
    folder = args.keep / name
    if not (folder / "seconds").exists() or (folder / "config.py").read_text() != config:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "config.py").write_text(config)
        variables = child_variables() | {"COMPASS_DATA_CACHE": str(args.keep)}
        with (folder / "log").open("w") as log:
            argv = [*command, str(folder / "config.py"), "-w", str(folder / "work")]
            process = subprocess.Popen(argv, cwd=folder, env=variables, stdout=log, stderr=log)
        seconds = seconds_to_end(process, args.timeout)
        if process.wait():
            sys.exit(f"{name} failed or ran out of time. See {folder / 'log'}.")
        (folder / "seconds").write_text(str(seconds))
    seconds = float((folder / "seconds").read_text())
    print(f"{name}: {seconds:.1f} s", flush=True)
    return seconds


def compare(ours: Path, theirs: Path) -> None:
    (ours,), (theirs,) = ours.glob("work/*"), theirs.glob("work/*")
    counts = {kind: {"sets": 0, "rows": 0, "unequal": 0} for kind in ("perplexity", "generation")}
    gap = 0.0
    for file in sorted(theirs.glob("predictions/model/*.json")):
        rows, own = json.loads(file.read_bytes()), json.loads((ours / file.relative_to(theirs)).read_bytes())
        labels = [key for key in rows["0"] if key.startswith("label: ")]
        count = counts["perplexity" if labels else "generation"]
        count["sets"] += 1
        for number, row in rows.items():
            gap = max([gap, *(abs(row[label]["PPL"] - own[number][label]["PPL"]) for label in labels)])
            count["rows"] += 1
            if any(row[key] != own[number][key] for key in ("origin_prompt", "prediction")):
                count["unequal"] += 1
                print(
                    f"  {file.stem} row {number}: {row['prediction']!r} against {own[number]['prediction']!r}"
                )
    print(f"{counts}; largest gap between two losses: {gap:.1e}")
    tables = [next(each.glob("summary/summary_*.csv")).read_text() for each in (ours, theirs)]
    print(f"The summaries are {'equal' if tables[0] == tables[1] else 'NOT equal'}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder laid out as OpenCompass's data/.")
    parser.add_argument("--datasets", nargs="+", default=PERPLEXITY.split())
    parser.add_argument(
        "--only", nargs="+", default=[""], help="Keep the sets whose names hold one of these."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--batch-sizes", nargs="*", type=int, default=[1, 2, 8])
    parser.add_argument("--limit", type=int, help="Rows of each set.")
    parser.add_argument("--max-out-len", type=int, default=32, help="Also caps the benchmarks' own.")
    parser.add_argument("--max-seq-len", type=int)
    parser.add_argument("--keep", type=Path, default=Path("out/eval_vs_opencompass"))
    parser.add_argument("--timeout", type=float, default=7200, help="Seconds for one command.")
    args = parser.parse_args()
    args.python, args.keep = opencompass_python(None), args.keep.absolute()
    args.keep.mkdir(parents=True, exist_ok=True)
    (args.keep / "data").unlink(missing_ok=True)
    (args.keep / "data").symlink_to(args.data.absolute())

    print(f"{args.model} in {args.dtype} on {len(os.sched_getaffinity(0))} cores")
    ours = seconds_of("onward", [sys.executable, "-m", "onward", "eval"], config_for(args, 1), args)
    opencompass = [args.python, "-m", "opencompass.cli.main", "--debug"]
    theirs = {
        size: seconds_of(f"batch-{size}", opencompass, config_for(args, size), args)
        for size in args.batch_sizes
    }
    if theirs:
        best = min(theirs, key=theirs.__getitem__)
        print(f"Onward is {theirs[best] / ours:.1f} times as fast as OpenCompass at batch size {best}.")
    if 1 in theirs:
        compare(args.keep / "onward", args.keep / "batch-1")


if __name__ == "__main__":
    main()
