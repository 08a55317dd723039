import random

import pytest

from onward._supervisor.startup import StartupWatch, Vitals
from onward._supervisor.watchdog import Stage, Watchdog, counted_time

TICK_S = 0.25


def seconds_until(stage, watchdog, cpu_share=1.0, **silence):
    ticks = 1
    while watchdog.silence(counted_time(TICK_S, cpu_share), **silence) is not stage:
        ticks += 1
    watchdog.end_silence(ended_well=False)
    return ticks * TICK_S


def pause(watchdog, seconds):
    stages = {watchdog.silence(TICK_S) for _ in range(int(seconds / TICK_S))}
    watchdog.end_silence(ended_well=True)
    return stages


def test_a_hang_is_suspected_at_25_s_and_overdue_at_30():
    assert [seconds_until(stage, Watchdog(None)) for stage in (Stage.SUSPECT, Stage.OVERDUE)] == [25, 30]


def test_the_deadline_is_learned_from_healthy_gaps_unless_it_is_fixed():
    learned, fixed = Watchdog(None), Watchdog(25)
    for watchdog in (learned, fixed):
        pause(watchdog, 20)
        watchdog.patience = 2
    assert [seconds_until(Stage.OVERDUE, watchdog) for watchdog in (learned, fixed)] == [200, 25]


def test_an_engine_that_slows_down_by_degrees_is_never_killed():
    for seed in range(50):
        chance, watchdog, gap_s = random.Random(seed), Watchdog(None), 5.0
        while gap_s < 1000:
            assert Stage.OVERDUE not in pause(watchdog, gap_s)
            gap_s *= chance.uniform(0.8, 4)


def test_two_minutes_of_suspension_count_as_one_tick():
    assert Watchdog(None).silence(counted_time(120)) is Stage.HEALTHY


def test_a_long_prefill_a_starved_engine_and_a_compilation_get_more_time_but_not_for_ever():
    assert seconds_until(Stage.OVERDUE, Watchdog(None), unread_chars=100_000) == 200
    assert seconds_until(Stage.OVERDUE, Watchdog(None), cpu_share=0.025) == pytest.approx(300, abs=1)
    assert seconds_until(Stage.OVERDUE, Watchdog(None), compiling=True) == 1830


def test_silences_are_excused_as_compiling_for_half_an_hour():
    watchdog, excused = Watchdog(None), 0
    while watchdog.silence(TICK_S) is Stage.HEALTHY or (
        watchdog.excuse_as_compiling() and (excused := excused + 1)
    ):
        pass
    assert excused == 1800 / 25


def test_a_silent_row_is_stuck_only_if_many_have_overtaken_it():
    stuck = Watchdog(None).row_is_stuck
    assert stuck(31, overtaken_by=200, in_flight=64, unread_chars=0)
    assert not stuck(3000, overtaken_by=64, in_flight=64, unread_chars=0)
    assert not stuck(10, overtaken_by=200, in_flight=64, unread_chars=0)


def test_a_row_that_is_not_streamed_is_stuck_only_once_it_could_have_written_its_whole_answer():
    passed_by_many = {"overtaken_by": 10_000, "in_flight": 64, "unread_chars": 0, "unseen_tokens": 8000}
    assert not Watchdog(None).row_is_stuck(300, tokens_each=8000, **passed_by_many)
    assert Watchdog(None).row_is_stuck(300, tokens_each=16_000, **passed_by_many)


@pytest.mark.parametrize(
    ("vitals_at", "hung_at_s", "activity"),
    [
        (lambda t: Vitals(), 120, "waiting"),
        (lambda t: Vitals(cpu_s=t / 100, read_bytes=int(100 * t)), 120, "waiting"),
        (lambda t: Vitals(cpu_s=t), 1800, "computing"),
        (lambda t: Vitals(log_bytes=int(t)), 1800, "waiting"),
        (lambda t: Vitals(written_bytes=int(2e6 * min(t, 600))), 720, "waiting"),
        (lambda t: Vitals(written_bytes=int(2e6 * t)), None, "downloading"),
        (lambda t: Vitals(memory_bytes=int(2e6 * t)), None, "loading"),
        (lambda t: Vitals(memory_bytes=int(2e8 * (t % 20))), None, "loading"),  # shards, mapped in turn
        (lambda t: Vitals(memory_bytes=int(5e6 * (t % 2))), 121, "waiting"),
        (lambda t: Vitals(read_bytes=int(2e6 * t), compiling=True), None, "compiling"),
    ],
)
def test_a_hung_start_is_told_from_a_download_a_load_and_a_compilation(vitals_at, hung_at_s, activity):
    watch = StartupWatch(120)
    hung = next((t for t in range(1, 4 * 3600) if watch.hung(1.0, vitals_at(t))), None)
    assert (hung, watch.activity) == (hung_at_s, activity)
