"""The flags of `onward run`."""

from typing import Annotated

import typer
from typer import Argument, Option

from onward._cli import engine_flags


def run(
    context: typer.Context,
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT", help="Files, folders or globs: JSONL, JSON, CSV, TSV, Parquet or text."),
    ],
    model: Annotated[
        str, Option(metavar="M", help="A hub name or a folder; for a server, the name to send.")
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help=".jsonl, .json, .csv or .parquet. [default: INPUT.out.jsonl]",
        ),
    ] = None,
    job: Annotated[str | None, Option(metavar="DIR", help="The job folder. [default: OUTPUT.job]")] = None,
    prompt: Annotated[
        str | None, Option(metavar="TEXT", help="A Jinja template over the row's fields.")
    ] = None,
    prompt_file: Annotated[str | None, Option(metavar="FILE", help="The same, from a file.")] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A template for the system prompt.")] = None,
    image_field: Annotated[
        str | None, Option(metavar="NAME", help="The field with the row's images. [default: image or images]")
    ] = None,
    response_field: Annotated[
        str | None, Option(metavar="NAME", help="The field for the answer. [default: response]")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="New tokens a row, at most. [default: 512]")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="[default: 0, greedy]")] = None,
    top_p: Annotated[float | None, Option(metavar="P", help="[default: 1, off]")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="[default: 0, off]")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End an answer at this text. Repeatable.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="[default: drawn once for the job]")] = None,
    n: Annotated[int | None, Option("-n", metavar="N", help="Answers a row. [default: 1]")] = None,
    json_schema: Annotated[
        str | None, Option(metavar="FILE", help="Make every answer fit this schema.")
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Any other request setting, such as min_p=0.05. Repeatable."),
    ] = None,
    no_thinking: Annotated[
        bool, Option("--no-thinking", help="Switch a reasoning model's thinking off.")
    ] = False,
    logprobs: Annotated[
        int | None, Option(metavar="N", help="Give each token's log-probability, and the N likeliest tokens.")
    ] = None,
    tools: Annotated[
        str | None, Option(metavar="FILE", help="Tools that the model may call, as a JSON list.")
    ] = None,
    adapter: engine_flags.Adapter = None,
    dtype: engine_flags.Dtype = "auto",
    max_model_len: engine_flags.MaxModelLen = None,
    engine: engine_flags.Engines = None,
    engine_python: engine_flags.EnginePython = None,
    engine_arg: engine_flags.EngineArg = None,
    engine_command: engine_flags.EngineCommand = None,
    tp: engine_flags.Ranks = None,
    replicas: engine_flags.Replicas = None,
    ray: engine_flags.Ray = None,
    concurrency: Annotated[
        int | None, Option(metavar="N", help="Rows in flight on each replica. [default: the engine's]")
    ] = None,
    stall_timeout: Annotated[
        float | None,
        Option(metavar="S", help="Seconds without progress that make a stall. [default: learned]"),
    ] = None,
    start_timeout: Annotated[
        float | None,
        Option(metavar="S", help="Seconds that a starting engine may show no life. [default: 120]"),
    ] = None,
    probes: Annotated[
        bool | None,
        Option("--probes/--no-probes", help="Check for corrupt output. [default: on, but off for a URL]"),
    ] = None,
    notify: Annotated[
        str | None, Option(metavar="URL", help="Post incidents and the end to Lark, Slack or any webhook.")
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Redo the rows that ended as errors.")
    ] = False,
    fresh: Annotated[bool, Option("--fresh", help="Set the old job aside, and start again.")] = False,
    limit: Annotated[int | None, Option(metavar="N", help="Only the first N rows.")] = None,
    metrics_port: Annotated[
        int | None, Option(metavar="N", help="Serve Prometheus metrics on 127.0.0.1:N; 0 takes a free port.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, and show a rendered prompt.")
    ] = False,
) -> None:
    """Run a batch job, or resume it.

    Exits with 0 if every row is ok, 3 if some ended as errors, 75 if interrupted, and 1 if it cannot proceed.
    """
    from onward._cli import running

    flags = {name: value for name, value in context.params.items() if name not in ("inputs", "dry_run")}
    raise typer.Exit(running.run(inputs, flags, dry_run=dry_run))
