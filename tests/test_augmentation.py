"""Speed, noise and SpecAugment: what they do to a clip, and that every profile still trains the same model."""

import re
import shutil

import numpy as np
import pytest
import soundfile
import torch

from lowres.config.loading import load_stage
from lowres.data.audio import Clip, read_clip, whole
from lowres.data.augmentation import Augmenter
from lowres.data.examples import clips_of
from lowres.data.order import steps_of
from lowres.errors import LowresError
from lowres.tasks.registry import open_task
from tests.support import shipped_tasks, tiny, tiny_whisper
from tests.support.against_plain_loop import plain_loop
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, final_weights, log_lines
from tests.support.selection import slow

SPEEDS = [0.8, 1.0, 1.25]


@pytest.fixture
def everything(project):
    (folder := project.folder / "noise" / "more").mkdir(parents=True)
    random = np.random.default_rng(0)
    soundfile.write(folder / "long.FLAC", random.uniform(-0.1, 0.1, (44_100 * 3, 2)), 44_100)
    soundfile.write(folder.parent / "short.wav", random.uniform(-0.5, 0.5, 800), 8_000)
    (folder / "LICENSE").write_text("not audio")
    return {"speed": SPEEDS, "noise": {"path": "noise", "snr": [5, 20], "probability": 0.7}, "spec_augment": True}


def stage_with(project, augment, **changes):
    return load_stage(project.stage(**{"data": {"augment": augment}} | changes)).stage


@pytest.mark.parametrize("speed", [0.9, 1.1])
def test_a_speed_changes_the_length_and_the_pitch_of_a_segment(tmp_path, speed):
    soundfile.write(tmp_path / "a.wav", np.concatenate([tiny.tone(1, it, 22_050) for it in (300, 1000)]), 22_050)
    wave = read_clip(Clip(str(tmp_path / "a.wav"), int(16_000 / speed), start=16_000, perturbation=speed))
    assert len(wave) == int(16_000 / speed)
    assert wave[200:-200] == pytest.approx(tiny.tone(2, 1000 * speed)[200 : len(wave) - 200], abs=2e-3)


def test_each_clip_takes_every_speed_in_turn_and_the_order_is_unchanged(project):
    plain, stage = (stage_with(project, it, max_steps=9) for it in ({}, {"speed": SPEEDS}))
    data, usual = open_task(stage).read("train"), open_task(plain).read("train").index
    seen = [data.index.take(positions) for positions in steps_of(stage, data.index)]
    assert [[row["row"] - 1 for row in step] for step in seen] == list(steps_of(plain, usual))
    assert list(steps_of(stage, data.index, done=4)) == list(steps_of(stage, data.index))[4:]
    too_long = 0
    for number, samples in enumerate(usual.column("samples"), 1):
        lengths = [int(samples / speed) if samples / speed <= 16_000 else samples for speed in SPEEDS]
        assert sorted(row["samples"] for step in seen for row in step if row["row"] == number) == sorted(lengths)
        too_long += lengths[0] == samples
    assert f"at speed 0.8, {too_long} row" in "".join(data.notes)


def test_whispers_times_follow_the_speed(project):
    row = {"audio": str(project.assets / "0.wav"), "offset": 0.2, "duration": 0.4, "response": "low"}
    data = {"train": str(tiny.write_rows(project.folder / "a.jsonl", [row])), "augment": {"speed": [1, 2]}}
    keys = tiny_whisper.keys(project.assets / tiny_whisper.FOLDER, timestamps=True)
    task = open_task(load_stage(project.stage(**keys, data=data)).stage)
    texts = [
        task.builder.files.tokenizer.decode(it["pieces"][1], decode_with_timestamps=True)
        for it in task.read("train").index.take([0, 1])
    ]
    assert [re.findall(r"\d\.\d+", text) for text in texts] == [["0.20", "0.60"], ["0.10", "0.30"]]


def test_a_task_is_asked_for_its_sizes_at_each_speed(project):
    stage = load_stage(shipped_tasks.stage(project, "flow", data={"augment": {"speed": [1, 0.5]}})).stage
    task = open_task(stage)
    usual, slower = task.read("train").index.take([0, tiny.ROWS])
    assert task.sizes(slower)[0] == pytest.approx(2 * task.sizes(usual)[0], rel=0.05)
    assert len(read_clip(clips_of(slower)[0])) == 2 * usual["samples"]


def test_noise_has_the_stated_ratio_and_probability(project, everything):
    augmenter, clip = Augmenter(stage_with(project, everything)), whole(project.assets / "0.wav")
    clean = read_clip(clip)
    added = [augmenter.read(clip, epoch) - clean for epoch in range(200)]
    ratios = [10 * np.log10(np.sum(clean**2) / np.sum(noise**2)) for noise in added if noise.any()]
    assert len(ratios) == pytest.approx(140, abs=15)
    assert (5 <= min(ratios) < 6, 19 < max(ratios) <= 20, len(set(ratios))) == (True, True, len(ratios))
    assert (augmenter.read(clip, None) == clean).all()


def test_spec_augment_masks_bands_and_frames_of_the_clip_alone(project, everything):
    augmenter, clip = Augmenter(stage_with(project, everything)), Clip("a.wav", 16_000)
    original = np.random.default_rng(0).normal(size=(1, 80, 3000))
    shares = []
    for epoch in range(50):
        augmenter.mask(masked := original.copy(), [clip], epoch)
        changed = (masked != original)[0]
        bands, frames = changed[:, :100].all(1), changed.all(0)
        assert (changed == (bands[:, None] | frames) & (np.arange(3000) < 100)).all()
        assert masked[0][changed] == pytest.approx(original[0, :, :100].mean())
        shares.append((bands.mean(), frames.sum() / 100))
    assert np.mean(shares, axis=0) == pytest.approx([0.12, 0.05], rel=0.2)


def test_the_plan_counts_the_longer_clips_and_says_what_the_cache_is_worth(project, everything):
    plain, slower, noisy = (
        project.plan(project.stage(encoder="wav2vec2", data={"augment": it, "max_seconds": 2}, max_steps=9), **FIXED)
        for it in ({}, {"speed": [0.5, 1]}, everything | {"spec_augment": False})
    )
    longest = max(whole(project.assets / f"{number}.wav").samples for number in range(tiny.ROWS))
    assert max(probe.sizes[0] for probe in slower.probes) == 2 * longest
    assert (slower.memory.peak_bytes > plain.memory.peak_bytes, slower.encoder_cache) == (True, True)
    assert slower.cache_bytes == pytest.approx(3 * plain.cache_bytes, rel=0.05)
    assert not noisy.encoder_cache
    assert re.search("not cached: its weights take .* adds about .* to each step", "".join(noisy.notes))
    with pytest.raises(LowresError, match="reads the waveform"):
        project.plan(project.stage(encoder="wav2vec2", data={"augment": everything}))


def test_a_speed_trains_as_the_plain_loop_does_on_such_files(project):
    """The cache holds the faster clips, and evaluation hears the recorded ones."""
    data = {"eval": str(project.assets / "eval.jsonl"), "augment": {"speed": 1.25}}
    plan = project.plan(project.stage(data=data, eval={"at_start": True}), **FIXED, optimizer="sgd")
    output = launch_together([plan])
    assert (plan.run.finished, plan.encoder_cache) == (True, True), output
    (faster := project.folder / "faster").mkdir()
    for number in range(tiny.ROWS):
        clip = whole(project.assets / f"{number}.wav")
        wave = read_clip(clip._replace(samples=int(clip.samples / 1.25), perturbation=1.25))
        soundfile.write(faster / f"{number}.wav", wave, 16_000, "FLOAT")
    spec = plan.stage.data.changed(train=str(shutil.copy(project.assets / "train.jsonl", faster)))
    _, expected = plain_loop(plan.changed(stage=plan.stage.changed(data=spec)))
    torch.testing.assert_close(final_weights(plan.run.path), expected.weights, rtol=0, atol=1e-5)
    evaluations = log_lines(plan.run.path, "eval")
    assert [it["step"] for it in evaluations] == [0, 4]
    assert evaluations[1]["metrics"]["loss"] == pytest.approx(expected.eval_loss, rel=1e-5)


# The CTC model trains an odd number of weights, which DeepSpeed's buckets must allow for.
@pytest.mark.parametrize(("kind", "zero_stage"), [("audio-llm", 0), slow("whisper", 3), slow("ctc", 2)])
def test_any_profile_and_a_resume_train_the_same_model(project, everything, kind, zero_stage):
    def plan(name, augment=everything, **settings):
        changes = {"data": {"augment": augment, "eval": None, "eval_fraction": 0.2}, "eval": {"at_start": True}}
        if kind == "ctc":
            changes["data"]["augment"] = augment | {"spec_augment": False}
            file = shipped_tasks.stage(project, kind, name, **changes)
        else:
            keys = tiny_whisper.keys(project.assets / tiny_whisper.FOLDER) if kind == "whisper" else {}
            file = project.stage(name, **changes, **keys, max_grad_norm=1)
        return project.plan_alike(file, **FIXED | {"optimizer": "sgd"} | settings)

    whole_run, quiet, paused = plan("whole"), plan("quiet", everything | {"noise": None}), plan("paused")
    output = launch_together([whole_run, quiet, paused], extras={"paused": {"pause_after": 3}})
    output += launch_together([plan("paused", devices=2, micro_batch_size=1, zero_stage=zero_stage)])
    assert paused.run.finished, output
    assert [it["step"] for it in log_lines(paused.run.path, "eval")] == [0, 4]
    expected = final_weights(whole_run.run.path)
    torch.testing.assert_close(final_weights(paused.run.path), expected, rtol=0, atol=1e-5)
    assert max((value - expected[name]).abs().max() for name, value in final_weights(quiet.run.path).items()) > 1e-4

    if kind == "audio-llm":
        (project.folder / "noise" / "short.wav").unlink()
        with pytest.raises(LowresError, match=r"files of `data.augment.noise.path` have been replaced"):
            project.plan(project.folder / "whole.yaml", **FIXED, dry_run=False)
