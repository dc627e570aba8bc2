"""The encoder cache: what it reuses, what it must not, and what it survives."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.data.audio import Clip
from lowres.data.index import Index
from lowres.data.order import steps_of
from lowres.data.shards import ABANDONED_SECONDS, Shards
from lowres.files import locations
from lowres.launch.machine.preflight import cache_shortfall
from lowres.tasks.audio_llm.task import AudioLlmTask
from tests.support import oracle, tiny
from tests.support.many_plans import launch_together
from tests.support.mishaps import in_workers
from tests.support.project import FIXED, final_weights, log_lines, set_flags

WRITER = """
import itertools, pathlib, sys
import numpy as np
from lowres.data.shards import Shards
shards = Shards(pathlib.Path(sys.argv[1]))
for number in itertools.count():
    shards.put(str(number), np.full(200_000, number % 256, dtype=np.uint8))
    shards.flush()
"""


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def shard_files():
    return sorted(locations.encoder_cache().rglob("*.safetensors"))


def cache_of(stage_file, dtype="fp32"):
    stage = load_stage(stage_file).stage
    return AudioLlmTask(stage, None).cache(Settings(device="cpu", dtype=dtype, encoder_cache=True))


def test_ranks_encode_each_clip_once_and_rebuild_what_is_damaged(project):
    def plans(*names):
        data = {"train": str(project.assets / "questions.jsonl")}
        return [project.plan_alike(project.stage(name, data=data), devices=2) for name in names]

    def counts(plan):
        (event,) = log_lines(plan.run.path, "cache")
        return event["clips"], event["encoded"]

    cold, warm = plans("cold", "warm")
    output = launch_together([cold, warm])
    assert warm.run.finished, output
    assert (counts(cold), counts(warm)) == ((4, 4), (4, 0))
    assert any("with `data.group_by_audio: true`" in note for note in cold.notes)
    cut_short, flipped = shard_files()  # one from each rank
    assert sum(path.stat().st_size for path in shard_files()) == pytest.approx(cold.cache_bytes, abs=1000)

    os.truncate(cut_short, cut_short.stat().st_size // 2)
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\x00\x00\x80\x7f")
    mended, again = plans("mended", "again")
    output = launch_together([mended, again])
    assert again.run.finished, output
    assert counts(mended) == (4, 2)
    assert "encoded again" in output
    assert not {cut_short, flipped} & set(shard_files())
    for plan in (warm, mended, again):
        torch.testing.assert_close(final_weights(plan.run.path), final_weights(cold.run.path), rtol=0, atol=0)


def test_whatever_changes_the_frames_changes_their_key(project):
    encoder = shutil.copytree(project.assets / "whisper", project.folder / "whisper")
    clip = project.folder / "clip.wav"
    soundfile.write(clip, tiny.tone(0.5), 16_000)
    entry = Clip(str(clip), 8000)

    def place(entry=entry, dtype="fp32", **changes):
        cache = cache_of(project.stage(encoder=encoder, **changes), dtype)
        return cache.shards.folder, cache.key(entry)

    assert place() == place(llm="gpt2", train=["projector"], model={"projector": {"type": "qformer", "stack": 2}})
    places = [
        place(),
        place(dtype="fp16"),
        place(model={"encoder_window": "trim"}),
        place(model={"projector": {"type": "ultravox"}}),
        *(place(entry._replace(**{name: 2})) for name in ("samples", "start", "channel", "speed")),
    ]
    for path in (clip, encoder / "model.safetensors"):
        # Changed in place, with its size and its date as they were.
        before = path.stat()
        time.sleep(0.02)
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        places.append(place())
    assert len(set(places)) == len(places)


def test_a_clip_that_changes_in_mid_run_is_heard_as_it_now_is(project):
    clip, cache = project.folder / "clip.wav", cache_of(project.stage())
    for hertz in (300, 2000):
        soundfile.write(clip, tiny.tone(0.5, hertz), 16_000, "FLOAT")
        expected = oracle.stock_frames(project.assets / "whisper", tiny.tone(0.5, hertz), "full")
        state = torch.get_rng_state()
        torch.testing.assert_close(cache.frames(Clip(str(clip), 8000)), expected)
        assert torch.get_rng_state().equal(state), "dropout would now differ"


def test_writers_that_race_and_are_killed_leave_only_whole_entries(tmp_path):
    folder = tmp_path / "shards"
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, folder]) for _ in range(2)]
    shards = Shards(folder)
    try:
        while len(shards) < 40 and all(writer.poll() is None for writer in writers):
            shards.refresh()
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    shards.refresh()
    assert len(shards) >= 40
    assert all((shards.get(str(number)) == number % 256).all() for number in range(len(shards)))
    assert shards.damaged == 0

    old, recent = folder / "old.partial", folder / "recent.partial"
    for path, age in ((old, 2 * ABANDONED_SECONDS), (recent, 0)):
        path.touch()
        os.utime(path, (time.time() - age,) * 2)
    shards.put("more", np.zeros(1, dtype=np.uint8))
    shards.flush()
    assert (old.exists(), recent.exists()) == (False, True)


def test_only_the_clips_that_are_missing_and_used_need_room(project, monkeypatch):
    whole, short = (project.plan(project.stage(max_steps=steps, batch_size=2), **FIXED) for steps in (6, 1))
    usage = namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(whole.cache_bytes))
    assert "encoded on the fly" in cache_shortfall(whole)
    assert cache_shortfall(short) is None
    cache = cache_of(project.stage())
    for entry in cache.entries(whole.examples_used())[:6]:
        cache.frames(entry)
    cache.shards.flush()
    assert cache_shortfall(whole) is None


def test_a_short_stages_plan_counts_the_clips_of_its_steps_and_all_of_its_evaluations(project):
    rows = [{"audio": str(project.assets / f"{at}.wav"), "response": "a"} for at in range(8)]
    splits = {"train": rows[:5], "eval": rows[5:]}
    data = {name: str(tiny.write_rows(project.folder / f"{name}.jsonl", it)) for name, it in splits.items()}
    stage = project.stage(data=data, max_steps=1, batch_size=2)
    plan, cache = project.plan(stage, **FIXED), cache_of(stage)
    train, evaluated = (Index(Path(it.index)) for it in (plan.train_data, plan.eval_data))
    (step,) = steps_of(plan.stage, train)
    clips = cache.entries([*train.take(step), *evaluated.take(range(3))])
    assert len(clips) == 5
    assert cache.entries(plan.examples_used()) == clips
    assert plan.disk_parts["encoder cache"] == sum(cache.frames(clip).nbytes for clip in clips) < plan.cache_bytes


@pytest.mark.parametrize("from_the_start", [True, False], ids=["from-the-start", "once-the-workers-run"])
def test_with_no_room_a_launch_encodes_on_the_fly(project, tmp_path, from_the_start):
    locations.cache().mkdir(parents=True)
    # A file, in which no one can write shards.
    variables = in_workers(tmp_path, f"open({str(locations.encoder_cache())!r}, 'a').close()")
    if from_the_start:
        locations.encoder_cache().touch()
    done = project.lowres("launch", "--profile", "cpu", project.stage(), *set_flags(**FIXED), variables=variables)
    assert "encoded on the fly" in done.stderr
    assert done.stderr.count("stage.yaml on cpu") == (1 if from_the_start else 2), "each plan is announced"
    assert len(log_lines(project.folder / "runs" / "stage")) == 4
    assert not log_lines(project.folder / "runs" / "stage", "cache")
    if from_the_start:
        evaluation = ["eval", "runs/stage", "--data", project.assets / "eval.jsonl", "--set", "eval.metrics=loss"]
        assert json.loads(project.lowres(*evaluation, "--json", *set_flags(**FIXED)).stdout)["loss"] > 0


def test_the_command_shows_and_clears_it_under_a_running_reader(project):
    cache, entry = cache_of(project.stage()), Clip(str(project.assets / "0.wav"), 1)
    frames = cache.frames(entry)
    cache.shards.flush()
    assert "whisper, fp32, full window: 1 clip" in project.lowres("cache", "show").stdout
    assert "removed" in project.lowres("cache", "clear").stdout
    assert not shard_files()
    assert "clip" not in project.lowres("cache", "show").stdout.replace(str(project.folder), "")
    assert cache.frames(entry).equal(frames)
    assert not shard_files(), "it was encoded again, not read from the open shard"
