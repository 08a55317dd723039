from hypothesis import given, settings
from hypothesis import strategies as st

from onward._pool.order import arrange
from onward._pool.shares import deal
from onward._protocol.requests import Request, Sampling


def ask(prompt, max_tokens=16, adapter=None):
    return Request(row=0, prompt=prompt, sampling=Sampling(max_tokens=max_tokens), adapter=adapter)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 100), st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), max_size=6))
def test_rows_go_to_the_emptiest_and_none_waits_beside_a_free_slot(waiting, replicas):
    loads, limits = [load for load, _ in replicas], [limit for _, limit in replicas]
    shares = deal(waiting, loads, limits)
    rooms = [max(0, limit - load) for load, limit in replicas]
    assert sum(shares) == min(waiting, sum(rooms))
    assert all(0 <= share <= room for share, room in zip(shares, rooms, strict=True))
    after = [(load + share, share, room) for load, share, room in zip(loads, shares, rooms, strict=True)]
    assert all(high <= low + 1 for high, got, _ in after if got for low, share, room in after if share < room)


def test_rows_that_differ_in_nothing_that_matters_keep_their_order():
    assert arrange([ask(f"{'system ' * 99}{word}") for word in "cab"]) == [[0], [1], [2]]


def test_rows_are_grouped_by_adapter_then_prefix_and_the_long_go_first():
    one, other = "one " * 200, "two " * 200
    requests = [
        ask(one + "a"),
        ask(other + "a", adapter="x"),
        ask(other + "b"),
        ask(one + "b"),
        ask("hi", 999),
    ]
    assert arrange(requests) == [[4], [0, 3], [2], [1]]


def test_a_job_ends_with_its_shortest_rows_though_all_are_within_a_factor_of_two():
    assert arrange([ask("hi", tokens) for tokens in (140, 250, 190)]) == [[1], [2], [0]]


def test_scored_token_ids_are_ordered_by_their_own_length_and_not_by_max_tokens():
    short, long = (
        Request(row=0, sampling=Sampling(), prompt_ids=(token,) * count, continuation_ids=((1,),))
        for token, count in ((1, 10), (2, 2000))
    )
    assert arrange([short, long]) == [[1], [0]]


def test_a_popular_prefix_is_split_into_groups():
    requests = [ask(f"{'one ' * 200}{row}") for row in range(300)] + [ask("hi")]
    assert sorted(map(len, arrange(requests))) == [1, 44, 128, 128]
