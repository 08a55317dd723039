"""A server's counters, and when they take the place of a stream."""

import pytest

from onward._engines.http.counters import Counters, MetricNames, cache_block_tokens, total
from onward._engines.http.streaming import Streaming
from onward._engines.interface import Meter
from onward._protocol.requests import Request, Sampling

NAMES = MetricNames(work=("written", "read"), generated="written", running="running")


def row(max_tokens, number=0):
    return Request(row=number, prompt="p", sampling=Sampling(max_tokens=max_tokens))


def counting(written):
    counters = Counters(NAMES, Meter())
    counters.read(b"written %d\n" % written)
    return counters


def test_counters_are_summed_over_their_labels():
    metrics = (
        b'# HELP a:b_total 9\na:b_total{x="1 2",y="}"} 3.0\na:b_total{x="3"} 1e+02\na:b_total_x 7\nc 4\n'
    )
    assert (total(metrics, "a:b_total"), total(metrics, "c")) == (103, 4)


def test_the_tokens_of_a_probe_are_no_rows_progress():
    counters = Counters(NAMES, meter := Meter())
    counters.read(b"written 100\nrunning 7\n")
    counters.discount(6)
    counters.read(b"written 106\nrunning 8\n")
    assert (meter.counted, meter.running, meter.steps) == (100, 8, 2)
    counters.read(b"written 110\n")
    assert meter.counted == 104


@pytest.mark.parametrize("value", [b"1e999", b"NaN", b"+Inf", b"-3"])
def test_a_counter_that_is_no_count_shows_nothing(value):
    Counters(NAMES, meter := Meter()).read(b"written %s\nrunning %s\n" % (value, value))
    assert meter == Meter()


@pytest.mark.parametrize(("caching", "tokens"), [(b"True", 16), (b"False", None)])
def test_the_block_size_counts_only_with_a_prefix_cache(caching, tokens):
    metrics = b'vllm:cache_config_info{block_size="16",enable_prefix_caching="%s"} 1.0\n' % caching
    assert cache_block_tokens(metrics) == tokens


@pytest.mark.parametrize(
    ("interval", "written", "request_", "streamed"),
    [
        (32, 6, row(500), True),
        (32, 6, row(8), False),
        (None, 6, row(500), False),
        (1, 6, row(500), False),
        (None, 0, row(500), True),  # as with --disable-log-stats
        (None, 6, row(6, number=-1), True),  # a probe
    ],
)
def test_an_answer_comes_whole_only_if_counters_show_its_progress(interval, written, request_, streamed):
    assert Streaming(interval, counting(written)).is_wanted(request_) is streamed


def test_without_counters_short_answers_come_whole_only_while_the_server_is_quick():
    streaming = Streaming(None, None)
    assert streaming.is_wanted(row(8))
    for _ in range(100):
        streaming.answered(0.01)
    assert (streaming.is_wanted(row(8)), streaming.is_wanted(row(500))) == (False, True)
    streaming.answered(2.0)
    assert streaming.is_wanted(row(8))
