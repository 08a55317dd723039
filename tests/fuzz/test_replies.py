"""Whatever a server sends, the row gets an outcome that can be recorded, a retry, or a named fault."""

import json

import msgspec
import pytest

from onward._engines.http import counters
from onward._engines.http.chunks import parse_chunk
from onward._engines.http.events import EventReader
from onward._engines.http.refusals import MissingTemplateError, RetryableError, refusal
from onward._engines.http.replies import Reply
from onward._engines.http.scores import read_echo, read_score, total
from onward._engines.http.throttle import wait_before_retry_s
from onward._engines.http.vitals import read_listing
from onward._engines.interface import Meter, Progress
from onward._journal.entries import from_line, to_line
from onward._protocol.errors import OnwardError
from onward._protocol.framing import Unframer, frame
from onward._protocol.replica_messages import Answer, Report
from onward._protocol.requests import Request, Sampling
from onward._protocol.results import FinishedRow, Outcome, RowError
from tests.fuzz.mutation import cut_up, damaged, seeds, twisted

NAMED_FAULTS = (RetryableError, RowError, OnwardError, MissingTemplateError)
USAGE = {"prompt_tokens": 2, "completion_tokens": 2}
TOKEN = {"token": "token_id:5", "id": 5, "logprob": -0.5}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{"}}
ECHO = {"token_logprobs": [None, -1.0, -2.0], "top_logprobs": [None, {"token_id:1": -1.0}, {}]}
STREAMS = {
    "chat": [
        {
            "choices": [
                {"delta": {"content": "a"}, "logprobs": {"content": [TOKEN | {"top_logprobs": [TOKEN]}]}}
            ]
        },
        {
            "choices": [
                {"index": 0, "delta": {"tool_calls": [CALL]}, "finish_reason": "stop", "stop_reason": 7}
            ]
        },
        {"choices": [], "usage": USAGE, "prompt_token_ids": [1, 2]},
    ],
    "completion": [
        {"choices": [{"text": "aEND", "token_ids": [7], "logprobs": ECHO, "prompt_token_ids": [1]}]},
        {"choices": [{"text": "b", "output_ids": [3], "finish_reason": "length", "matched_stop": "END"}]},
        {"timings": {"cache_n": 1, "prompt_n": 1, "predicted_n": 2}},
        {"sglext": {"input_ids": [1], "output_ids": [[7, 3]]}},
    ],
    "failure": [{"choices": [{"text": "a"}]}, {"error": {"message": "no", "code": 400}}],
}
SCORED = {"choices": [{"text": "abc", "logprobs": ECHO | {"text_offset": [0, 1, 2]}}], "usage": USAGE}


def spoilt(value, chance):
    return (
        json.dumps(twisted(value, chance)).encode()
        if chance.random() < 0.7
        else damaged(json.dumps(value).encode(), chance)
    )


def assert_recordable(outcome, generated=0):
    """It travels to the coordinator, is written to the journal, and is read back."""
    (report,) = Unframer(Report).feed(frame(Report([Answer(0, outcome, 0)], generated)))
    row = FinishedRow(0, 0, msgspec.Raw(b"{}"), report.answers[0].outcome, 1)
    assert from_line(to_line(row)) == row
    assert abs(outcome.prompt_tokens) + abs(outcome.completion_tokens) < 2**40  # so that totals fit too


@pytest.mark.parametrize("name", STREAMS)
def test_a_spoilt_stream(name):
    sampling = Sampling(stop=("END",), stop_token_ids=(7,))
    request = Request(row=0, prompt="p", sampling=sampling, token_ids=True, top_logprobs=1)
    for seed, chance in seeds(600):
        print("seed", seed)
        events = [json.dumps(event).encode() for event in STREAMS[name]]
        place = chance.randrange(len(events))
        events[place] = spoilt(STREAMS[name][place], chance)
        reader, meter = EventReader(), Meter()
        reply = Reply(request, Progress(), meter, stop_here=chance.random() < 0.3)
        pieces = cut_up(b"".join(b"data: " + event + b"\n\n" for event in events), chance)
        try:
            for data in [data for piece in pieces for data in reader.feed(piece)] + reader.finish():
                if not reply.cut:
                    reply.add(parse_chunk(data))
            outcome = reply.outcome()
        except RowError as error:
            outcome = error.outcome
        except NAMED_FAULTS as error:
            str(error).encode()
            continue
        assert_recordable(outcome, meter.generated)


def test_a_spoilt_score():
    for seed, chance in seeds(600):
        print("seed", seed)
        data = spoilt(SCORED, chance)
        try:
            score, context_tokens = read_score(data, "a", "bc")
            scores = (score, total(read_echo(data)))
        except NAMED_FAULTS:
            continue
        assert_recordable(Outcome(scores=scores, prompt_tokens=context_tokens))


def test_a_spoilt_refusal():
    body = {"error": {"message": "maximum context length is 90 tokens, request has 80 input tokens"}}
    for seed, chance in seeds(600):
        print("seed", seed)
        value = damaged(chance.choice([b"12", b"Fri, 25 Dec 2026 08:00:00 +0100"]), chance)
        headers = {chance.choice(["retry-after", "retry-after-ms"]): value.decode(errors="surrogateescape")}
        fault = refusal(chance.choice([400, 429, 503]), spoilt(body, chance), headers, {"prompt": "a"})
        assert isinstance(fault, NAMED_FAULTS)
        str(fault).encode()
        if isinstance(fault, RetryableError):
            assert 0 < wait_before_retry_s(1, fault.wait_s) <= 600


def test_spoilt_vitals():
    listing = {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 8}, {"id": "n"}]}
    for seed, chance in seeds(600):
        print("seed", seed)
        context_tokens = read_listing(spoilt(listing, chance), "m").context_tokens
        assert context_tokens is None or (type(context_tokens) is int and context_tokens > 0)
        metrics = damaged(b'a{m="x"} 1.5e3\nb 2\nvllm:cache_config_info{block_size="16"} 1\n', chance)
        names, meter = counters.MetricNames(work=("a", "b"), generated="a", running="b"), Meter()
        counters.Counters(names, meter).read(metrics)
        assert min(meter.counted, meter.batched, counters.cache_block_tokens(metrics) or 0) >= 0
