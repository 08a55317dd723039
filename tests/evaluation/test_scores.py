import random
import statistics

import pytest

from onward._frontends.evaluation.intervals import interval_of
from onward._frontends.evaluation.replies import Group
from onward._frontends.evaluation.scores import Coverage, as_csv, as_table, scores_of


def test_pass_or_fail_rows_get_wilsons_interval():
    assert interval_of([(100.0, 1)] * 81 + [(0.0, 1)] * 182) == pytest.approx((25.53, 36.62), abs=0.01)
    assert interval_of([(0.0, 10)] * 2) == pytest.approx((0, 16.11), abs=0.01)
    assert interval_of([(50.0, 1)]) is None


@pytest.mark.parametrize(("parts", "size"), [(3, 1), (7, 1), (32, 5)])
def test_an_interval_holds_the_true_mean_19_times_in_20(parts, size):
    rng, hits = random.Random(0), 0
    for _ in range(1500):
        low, high = interval_of(
            [(statistics.fmean(rng.gauss(50, 5) for _ in range(size)), size) for _ in range(parts)]
        )
        hits += low < 50 < high
    assert 0.93 < hits / 1500 < 0.97


def test_a_group_rests_on_its_members():
    coverages = {
        "a": Coverage(100, 10, 0, {"accuracy": (34.0, 46.0)}, []),
        "b": Coverage(300, 0, 100, {"score": (52.0, 68.0)}, ["the first 300 of 900 rows"]),
    }
    figures = {"a": {"accuracy": 40.0, "odd": float("nan")}, "b": {"score": 60.0, "auc": 70.0}}
    figures |= {"both": {"naive_average": 50.0}, "spread": {"standard_deviation": 10.0}}
    groups = {"both": Group({"a": 1, "b": 1}, True), "spread": Group({"a": 1, "b": 1}, False)}
    scores = scores_of("m", figures, coverages, groups)
    assert as_csv(scores).splitlines()[1:] == [
        "m,a,accuracy,40.00,34.00,46.00,100,0.9000,0.0000,",
        "m,b,score,60.00,52.00,68.00,300,1.0000,0.3333,the first 300 of 900 rows",
        "m,b,auc,70.00,,,300,1.0000,0.3333,the first 300 of 900 rows",
        "m,both,naive_average,50.00,45.00,55.00,400,0.9750,0.2500,some members are partial",
        "m,spread,standard_deviation,10.00,,,400,0.9750,0.2500,some members are partial",
    ]
    assert [line.split()[1] for line in as_table(scores, groups).splitlines()] == [
        "dataset",
        "both",
        "spread",
    ]
