"""The window, against a server that has a batch limit of its own and does not say what it is."""

import pytest

from onward._supervisor.window import Window

TICK_S = 0.25


def serve(window, seconds, *, limit, answer_s=10.0, supply=10**9):
    """Return how many sequences ran at each tick."""
    ran, owed = [], 0.0
    for _ in range(round(seconds / TICK_S)):
        sent = min(window.size, supply)
        ran.append(running := min(sent, limit))
        finished, owed = divmod(owed + running * TICK_S / answer_s, 1)
        window.observe(TICK_S, running=running, sent=sent, preparing=0, finished=int(finished))
    return ran


@pytest.mark.parametrize("limit", [1, 8, 100, 256, 1024, 4096])
def test_the_batch_is_full_within_two_seconds_and_the_queue_ends_up_short(limit):
    window = Window(256)
    ran = serve(window, 120, limit=limit)
    assert set(ran[8:]) == {limit}
    assert limit < window.size <= limit + max(16, limit // 4)


def test_short_answers_get_a_queue_that_covers_the_time_to_refill_it():
    window = Window(256)
    serve(window, 120, limit=256, answer_s=0.5)
    assert (window.batch, window.size) == (256, 512)


def test_it_follows_a_cache_that_fills_up_and_empties_again():
    window = Window(256)
    serve(window, 60, limit=1024)
    serve(window, 90, limit=100)
    assert window.batch == 100 and window.size < 150
    assert serve(window, 2, limit=1024)[-1] == 1024


def test_a_lack_of_rows_is_not_taken_for_the_limit():
    window = Window(256)
    serve(window, 300, limit=256, supply=4)
    assert window.size >= 256


def test_it_never_holds_more_than_there_are_sockets_for():
    window = Window(256, most=300)
    assert max(serve(window, 60, limit=4096)) == window.size == 300
