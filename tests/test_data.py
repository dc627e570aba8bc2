"""Manifests, audio and batches."""

import json
import random
from itertools import groupby, islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile

from lowres.config.settings import Settings
from lowres.data.audio import count_samples, read_audio
from lowres.data.batching import Kinship, MemoryBudget, split_step
from lowres.data.index import Index
from lowres.data.manifest import Row, read_rows
from lowres.data.order import shuffled_steps
from lowres.errors import LowresError
from lowres.tasks.audio_llm import AudioLlmTask
from tests.support.tiny import tone, write_rows

GOOD = {"audio": "short.wav", "prompt": "Pitch?", "response": "low"}


@pytest.fixture
def plan_rows(project):
    soundfile.write(project.folder / "short.wav", tone(0.3), 16_000)
    soundfile.write(project.folder / "long.wav", tone(1.5), 16_000)
    soundfile.write(project.folder / "empty.wav", tone(0), 16_000)
    (project.folder / "text.wav").write_text("not audio")

    def plan_rows(*rows, llm="llama", **data):
        lines = [row if isinstance(row, str) else json.dumps(GOOD | row) for row in rows]
        (project.folder / "rows.jsonl").write_text("\n".join(lines))
        return project.plan(project.stage(llm=llm, data={"train": "rows.jsonl", **data}))

    return plan_rows


def examples(plan):
    index = Index(Path(plan.train_data.index))
    return index.take(list(range(len(index))))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"audio": "gone.wav"}, "no such audio file"),
        ({"audio": "text.wav"}, "cannot read the audio"),
        ({"audio": "empty.wav"}, "no samples"),
        ({"audio": "a\0b"}, "not a usable path"),
        ({"audio": ["a", "b"]}, "`audio` must be text"),
        ({"response": " "}, "`response` is empty"),
        ({"response": "\ud83d"}, "surrogate"),
        ('{"audio": "short.wav", "text": "low"}', "no `response`; the row has audio, text"),
        ('{"audio": "short.wav", "promt": "a", "response": "low"}', "did you mean `prompt`"),
        ('{"audio": "short.wav", "response": "a", "response": "b"}', "given twice"),
        ('{"audio": "short.wav", ', "not JSON"),
        ("3", "not a JSON object"),
    ],
)
def test_a_bad_row_is_named_and_only_skipped_on_request(plan_rows, row, reason):
    with pytest.raises(LowresError, match=f"rows.jsonl:3: .*{reason}"):
        plan_rows({}, "", row)
    plan = plan_rows({}, "", row, bad_rows="skip")
    assert plan.train_data.examples == 1
    assert any("1 row is unusable" in note and "rows.jsonl:3" in note for note in plan.notes)


@pytest.mark.parametrize("row", [{"audio": "long.wav"}, {"response": "low " * 40}])
def test_a_long_row_stops_the_launch_or_is_skipped(plan_rows, row):
    with pytest.raises(LowresError, match=r"rows\.jsonl:2: .*`data\.max_"):
        plan_rows({}, row, max_tokens=30)
    plan = plan_rows({}, row, max_tokens=30, too_long="skip")
    assert plan.train_data.examples == 1
    assert any("1 row is too long and will be skipped" in note for note in plan.notes)


def test_truncation_cuts_to_the_limits_and_adds_no_end_token(plan_rows):
    plan = plan_rows({"audio": "long.wav", "response": "low " * 40}, max_tokens=30, too_long="truncate")
    task = AudioLlmTask(plan.stage, None)
    (example,) = examples(plan)
    assert task.against_limits(task.sizes(example)) == {"data.max_seconds": 1, "data.max_tokens": 30}
    assert task.collate([example], Settings(device="cpu")).clips.samples == [16_000]
    assert example["response_ids"][-1] not in task.blueprint.chat.stop_ids
    assert any("1 row is too long and will be truncated" in note for note in plan.notes)


def test_a_row_cut_down_to_no_target_is_bad(plan_rows):
    with pytest.raises(LowresError, match="leave no response"):
        plan_rows({}, max_tokens=8, too_long="truncate")


def test_audio_and_text_must_fit_the_llms_positions(plan_rows):
    with pytest.raises(LowresError, match="96 positions leave 92"):
        plan_rows({"response": "low " * 100}, llm="gpt2")


def test_a_file_with_no_usable_rows_is_refused(plan_rows):
    with pytest.raises(LowresError, match="no rows are left"):
        plan_rows({"audio": "gone.wav"}, bad_rows="skip")


def test_rows_without_a_prompt_get_the_stages(plan_rows):
    given, default, empty = examples(plan_rows({}, {"prompt": None}, {"prompt": ""}, prompt="Pitch?"))
    assert given["prompt_ids"] == default["prompt_ids"] != empty["prompt_ids"]


def test_a_windows_path_finds_its_file(plan_rows):
    clean, windows = examples(plan_rows({}, {"audio": ".\\short.wav"}))
    assert clean | {"row": 2} == windows


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_manifests_as_people_save_them(tmp_path, encoding):
    text = '{"Audio ": "a.wav", "response": 1.50}\r\n\r\n{"audio": "b.wav", "prompt": "何\u2028?", "response": "é"}'
    (tmp_path / "rows").write_bytes(text.encode(encoding))
    assert list(read_rows(tmp_path / "rows")) == [Row(1, "a.wav", None, "1.50"), Row(3, "b.wav", "何\u2028?", "é")]


def test_a_json_array_is_named_as_such(tmp_path):
    with pytest.raises(LowresError, match="not JSON lines"):
        list(read_rows(write_rows(tmp_path / "rows", [[GOOD]])))


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 8_000, 1), ("a.flac", 44_100, 2), ("a.wav", 48_000, 6)]
)
def test_any_rate_and_channels_read_as_16_khz_mono(tmp_path, name, rate, channels):
    soundfile.write(tmp_path / name, np.tile(tone(0.5, rate=rate)[:, None], channels), rate)
    wave = read_audio(tmp_path / name)
    assert len(wave) == count_samples(tmp_path / name) == 8_000
    np.testing.assert_allclose(wave[200:-200], tone(0.5)[200:-200], atol=1e-3)
    np.testing.assert_allclose(read_audio(tmp_path / name, 1_000), wave[:1_000], atol=1e-6)


def test_every_example_comes_once_an_epoch_and_once_in_its_step():
    chance = random.Random(0)
    for _ in range(200):
        count, batch, ranks, micro = (chance.randint(1, top) for top in (60, 20, 8, 6))
        per_epoch = -(-count // batch)
        steps = list(islice(shuffled_steps(count, batch, chance.randrange(2**32)), 2 * per_epoch))
        for epoch in (steps[:per_epoch], steps[per_epoch:]):
            assert sorted(position for step in epoch for position in step) == list(range(count))
        shares = split_step([(chance.randint(1, 9),) for _ in steps[0]], ranks, micro, None)
        assert sorted(at for share in shares for part in share for at in part) == list(range(len(steps[0])))
        assert all(0 < len(part) <= micro for share in shares for part in share)


def test_no_micro_batch_is_over_the_budget_once_padded():
    chance = random.Random(0)
    grid = [[1, 10, 50], [1, 20]]
    costs = [audio * audio + audio * text + 5 * text for audio in grid[0] for text in grid[1]]
    for _ in range(200):
        budget = MemoryBudget(room_bytes=chance.randint(3_600, 20_000), grid=grid, example_bytes=costs)
        sizes = [(chance.choice([3, 8, chance.randint(1, 50)]), chance.randint(1, 20)) for _ in range(40)]
        shares = split_step(sizes, chance.randint(1, 4), 64, budget)
        assert sorted(at for share in shares for part in share for at in part) == list(range(40))
        for part in (part for share in shares for part in share):
            audio, text = (max(sizes[at][kind] for at in part) for kind in (0, 1))
            assert len(part) * (audio * audio + audio * text + 5 * text) <= budget.room_bytes
        loads = [sum(budget.cost(sizes[at]) for part in share for at in part) for share in shares]
        assert max(loads) - min(loads) <= max(map(budget.cost, sizes))


def test_a_packed_micro_batch_pays_for_each_clip_once():
    chance = random.Random(0)
    for _ in range(200):
        room, ranks = chance.randint(60, 300), chance.randint(1, 4)
        budget = MemoryBudget(room_bytes=room, grid=[[0, 50], [1, 9]], example_bytes=[1, 9, 51, 59], padded=False)
        clips = [chance.randint(1, 50) for _ in range(chance.randint(1, 12))]
        kin = [Kinship(chance.randrange(len(clips)), (0, chance.randint(1, 9))) for _ in range(40)]
        shares = split_step([(clips[clip], text) for clip, (_, text) in kin], ranks, 64, budget, kin)

        def cost(part, clips=clips, kin=kin):
            return sum(clips[clip] for clip in {kin[at].family for at in part}) + sum(kin[at].rest[1] for at in part)

        assert sorted(at for share in shares for part in share for at in part) == list(range(40))
        assert all(shares), "a rank is idle"
        for share in shares:
            assert all(cost(part) <= room for part in share)
            assert all(cost([*part, following[0]]) >= room for part, following in pairwise(share))


def test_padded_micro_batches_are_of_like_lengths():
    budget = MemoryBudget(room_bytes=10**6, grid=[[0, 100]], example_bytes=[0, 100])
    assert split_step([(10,), (100,), (11,), (95,), (12,)], 1, 64, budget) == [[[1, 3], [4, 2, 0]]]


def test_grouped_steps_keep_each_group_together_and_their_size():
    chance = random.Random(0)
    for _ in range(100):
        groups = np.array([chance.randrange(9) for _ in range(chance.randint(30, 60))])
        batch = chance.randint(1, 20)
        per_epoch = -(-len(groups) // batch)
        steps = list(islice(shuffled_steps(len(groups), batch, chance.randrange(2**32), groups), 2 * per_epoch))
        first, second = (np.concatenate(epoch) for epoch in (steps[:per_epoch], steps[per_epoch:]))
        assert sorted(first) == sorted(second) == list(range(len(groups)))
        assert list(first) != list(second)
        assert len(list(groupby(groups[first]))) == len(set(groups))
        assert {len(step) for step in steps[: per_epoch - 1]} == {batch}


def test_the_order_is_the_same_in_every_release():
    assert list(islice(shuffled_steps(5, 3, seed=0), 4)) == [[2, 0, 3], [4, 1], [0, 1, 3], [2, 4]]
