"""The wakeword recipe on audio, held to openWakeWord's own `Model`."""

import sys

import numpy as np
import pytest
import soundfile
import torch

import lowres
from lowres.cli.export import export
from lowres.config.loading import load_stage
from lowres.errors import LowresError
from lowres.launch.task_check import check_rules
from lowres.tasks.registry import open_task
from lowres.tasks.user.data import user_example
from tests.support import tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project
from tests.support.shipped_tasks import module, stage

# A new `Model` asks onnxruntime for CUDA.
pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")
recipe = module("wakeword")


def write(path, wave, rate=16_000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, wave, rate)
    return path


def on_folders(project, *more, **changes):
    """The wake word is a high tone, and the other sounds are low ones."""
    for number in range(2):
        write(project.folder / f"positive/{number}.wav", tiny.tone(0.3 + 0.1 * number, 2000))
        write(project.folder / f"negative/{number}.wav", tiny.tone(0.3 + 0.1 * number, 300))
    data = [str(project.folder / "positive"), str(project.folder / "negative"), *map(str, more)]
    return stage(project, "wakeword", data={"train": data, "eval": data}, **changes)


def new_model(*files):
    import openwakeword

    return openwakeword.Model([str(file) for file in files])


@pytest.fixture(scope="module")
def run(tmp_path_factory, assets):
    project = Project(tmp_path_factory.mktemp("wakeword"), assets)
    file = on_folders(project, assets / "negative.npy", task_args={"width": 16}, batch_size=7, max_steps=30)
    plan = project.plan(file, **FIXED)
    output = launch_together([plan])
    assert plan.run.finished, output
    return plan.run.path


def test_openwakeword_runs_the_export_with_lowres_scores(run, tmp_path):
    export(run, tmp_path / "export", kind="onnx", trusted=True)
    # With its padding, the first is a whole number of chunks.
    files = [
        write(tmp_path / f"{hertz}.wav", tiny.tone(seconds, hertz)) for seconds, hertz in [(0.32, 2000), (0.37, 300)]
    ]
    own = lowres.load(run, trust_remote_code=True).generate(files)
    for file, score in zip(files, own, strict=True):
        streamed = new_model(tmp_path / "export/wakeword.onnx").predict_clip(str(file))
        assert max(it["wakeword"] for it in streamed) == pytest.approx(score, abs=1e-4)
    # It has learnt the tones, and the sigmoid is not so flat there that any features would pass.
    assert 0.999 > own[0] > 0.5 > own[1] > 0.001


def test_the_features_are_those_that_model_streams(assets):
    pcm = soundfile.read(assets / "1.wav", dtype="int16")[0]
    features = recipe.Features().build()(torch.tensor(pcm / 32768, dtype=torch.float32))
    assert features.shape == recipe.Features().shape(len(pcm))
    model, example = new_model(), {"features": features, "samples": len(pcm), "positive": False}
    scored = len(model.predict_clip(pcm)) - 5
    np.testing.assert_allclose(features[:, :96], model.preprocessor.get_features(scored + 15)[0], atol=1e-3)
    # Two seconds of silence later, only the frames before the clip differ.
    model.predict_clip(np.zeros(1, np.int16))
    model.predict_clip(pcm)
    settled = recipe.heard(example | {"seed": 0})
    np.testing.assert_allclose(settled, model.preprocessor.get_features(scored + 15)[0], atol=1e-3)
    assert np.abs(settled - features[:, :96].numpy()).max() > 1


def test_a_clip_is_one_target_with_its_best_windows_score(assets):
    task, frames = recipe.WakeWord(), recipe.frames_of(8000)
    # The model below reads a window's last frame. The best one is before the clip has ended.
    features = (
        torch.zeros(frames, 192).index_fill(0, torch.tensor([20, 21]), 3).index_fill(0, torch.tensor([30]), 1) - 2
    )
    clips = [{"features": features, "samples": 8000, "seed": 2, "positive": it} for it in (True, False)]
    metrics = task.metrics(lambda windows: windows[:, -1, 0], task.collate(clips))
    assert [float(it) for it in metrics["loss"]] == pytest.approx([2 * np.log(1 + np.e), 2])
    assert [float(it) for it in metrics["recall"]] == [0, 1]
    assert [float(it) for it in metrics["false_accepts_per_hour"]] == pytest.approx([2, 0.5 / 3600])


def test_it_keeps_the_contract_on_audio(project):
    assert not any(dict(check_rules(load_stage(on_folders(project)))).values())


def test_folders_are_read_whole_and_long_negatives_in_pieces(project):
    file, negative = on_folders(project), project.folder / "negative"
    write(project.folder / "positive/Ana [1]/LOUD.WAV", np.zeros((44_100 * 12, 2)), 44_100)
    long = write(project.folder / "elsewhere/long.flac", np.zeros(8000 * 33), 8000)
    (negative / "linked").symlink_to(long.parent)
    (long.parent / "back").symlink_to(negative)
    for stray in (".DS_Store", "._0.wav", "Thumbs.db", "README.TXT"):
        (negative / stray).write_text("no audio")
    data = open_task(load_stage(file).stage).read("train")
    assert not data.refusal()
    rows = data.index.take(np.arange(len(data.index)))
    found = [
        (user_example(row)["positive"], row["clips"][0]["start"] / 16_000, row["samples"] / 16_000) for row in rows
    ]
    short = [(0, 0.3), (0, 0.4)]
    assert found == [(True, *it) for it in [*short, (0, 12)]] + [
        (False, *it) for it in [*short, *((8.25 * at, 8.25) for at in range(4))]
    ]
    (negative / "broken.wav").write_text("no audio")
    assert "broken.wav" in str(open_task(load_stage(file).stage).read("train").refusal())


def test_a_folder_must_say_what_it_holds(project):
    (other := project.folder / "hey_lowres").mkdir()
    with pytest.raises(LowresError, match=r"(?s)hey_lowres: its name matches neither.*task_args.positive"):
        project.plan(on_folders(project, other))
    with pytest.raises(LowresError, match=r"negative: its name matches both `\*tive` and `negative\*`"):
        project.plan(on_folders(project, task_args={"positive": "*tive"}))


@pytest.mark.parametrize("package", [None, "without its models"])
def test_a_missing_library_is_named(tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.setitem(sys.modules, "openwakeword", None)
    if package:
        del sys.modules["openwakeword"]
        (tmp_path / "openwakeword").mkdir()
        (tmp_path / "openwakeword/__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
    task = recipe.WakeWord()
    for needing in (task.frozen_front_end().build, lambda: task.export(task.build(), tmp_path, "onnx")):
        with pytest.raises(LowresError, match="the extra `wakeword`"):
            needing()
