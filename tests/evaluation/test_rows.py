"""A benchmark's calls become requests, and the answers become OpenCompass's losses."""

import json
import math
import random

import pytest

from onward._frontends.evaluation.worker.errors import UnusableError
from onward._frontends.evaluation.worker.rows import Generation, NextToken, Perplexity, requests_for
from onward._frontends.evaluation.worker.sampling import sampling_of
from onward._frontends.evaluation.worker.tape import Player, Recorder

PAD = 0


def logprob(tokens, place):
    """Of a model that looks at the whole prefix."""
    return -random.Random(str(tokens[: place + 1])).random()


def outcome_of(request):
    stem = request["prompt_ids"]
    texts = [stem + ending for ending in request["continuation_ids"]]
    return {
        "prompt_logprobs": [None, *(logprob(stem, place) for place in range(1, len(stem)))],
        "scores": [{"logprob": sum(logprob(t, p) for p in range(len(stem), len(t)))} for t in texts],
    }


def loss_alone(tokens, masked):
    counted = [p for p in range(max(1, masked), len(tokens)) if tokens[p] != PAD]
    return -sum(logprob(tokens, p) for p in counted) / (len(tokens) - tokens.count(PAD) - masked)


@pytest.mark.parametrize("seed", range(30))
def test_each_loss_is_that_of_its_text_alone(seed):
    rng, rows = random.Random(seed), 4
    stems = [[rng.randrange(9) for _ in range(rng.randrange(6))] for _ in range(rows)]
    texts = [[*stem, *rng.choices(range(4), k=rng.randrange(3)), 5, 6, 7, 8] for _ in "abc" for stem in stems]
    calls = [Perplexity(text, PAD, rng.choice([0, 0, 0, 3])) for text in texts]
    requests, slots = requests_for(calls, rows)
    outcomes = list(map(outcome_of, requests))
    losses = [call.loss(outcomes[slot.request], slot.ending) for call, slot in zip(calls, slots, strict=True)]
    assert losses == pytest.approx([loss_alone(call.tokens, call.masked) for call in calls])


def test_the_candidates_of_a_row_are_one_request():
    texts = [[1, 2, 3], [4, 5], [1, 2, 3, 9], [4, 6]]
    requests, _ = requests_for([Perplexity(text, PAD) for text in texts], rows=2)
    assert [(each["row"], each["prompt_ids"], each["continuation_ids"]) for each in requests] == [
        (0, [1, 2], [[3], [3, 9]]),
        (1, [4], [[5], [6]]),
    ]


def test_a_text_with_nothing_to_count_has_no_loss():
    assert math.isnan(Perplexity([PAD, PAD], PAD).loss({"prompt_logprobs": [None]}, 0))


def recorded(folder, calls, seed="a"):
    recorder = Recorder()
    for call in calls:
        recorder.answer(call)
    recorder.save(folder, len(calls), seed)
    return [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]


def test_the_player_counts_failed_and_cut_off_rows_and_notices_other_prompts(tmp_path):
    calls = [Generation([1], {}), Generation([2], {}), NextToken([3], [4]), Generation([5], {})]
    recorded(tmp_path, calls)
    cut = {"choices": [{"text": "a", "finish_reason": "length"}]}
    outcomes = [cut, {"error": {"code": "kills-engine"}}, {"scores": [{"logprob": None}]}, cut]
    (tmp_path / "answers.jsonl").write_text("\n".join(map(json.dumps, outcomes)))
    player = Player(tmp_path, rows=4)
    assert [player.answer(call) for call in calls[:3]] == [(cut, 0), None, None]
    assert (player.cut_off, list(player.failures)) == ({0}, [1, 2])
    for mistake in (player.check_played_out, lambda: player.answer(Generation([6], {}))):
        with pytest.raises(UnusableError, match="not the same"):
            mistake()


def test_samples_repeat_in_one_run_folder_and_differ_between_rows_and_folders(tmp_path):
    calls = [Generation([1], {"temperature": 1.0})] * 2
    first, again, other = ([r["sampling"]["seed"] for r in recorded(tmp_path, calls, s)] for s in "aab")
    assert first == again
    assert len({*first, *other}) == 4


def test_a_models_own_sampling_is_off_but_its_penalty_holds():
    own = {
        "do_sample": True,
        "temperature": 0.6,
        "repetition_penalty": 1.1,
        "eos_token_id": 2,
        "num_beams": 1,
    }
    assert sampling_of(own, {"max_new_tokens": 5, "pad_token_id": 0}) == {
        "max_tokens": 5,
        "repetition_penalty": 1.1,
    }
    sampled = sampling_of(own, {"do_sample": True, "eos_token_id": 7})
    assert (sampled["temperature"], sampled["top_k"], sampled["stop_token_ids"]) == (0.6, 50, [7])


def test_a_setting_that_no_engine_has_is_refused():
    with pytest.raises(UnusableError, match="num_beams=4"):
        sampling_of({}, {"num_beams": 4})
