"""The optional parts of `lowres.Task`: a cached front end, clips from `examples`, `generate` and `export`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from typer.testing import CliRunner

import lowres
from lowres.cli.app import app
from lowres.config.loading import load_profile, load_stage
from lowres.config.settings import Settings
from lowres.errors import LowresError
from lowres.launch.fetch import fetch_stage
from lowres.launch.planning import plan_stages
from lowres.launch.task_check import check_rules
from lowres.tasks.registry import open_task
from tests.support import pitch_task, tiny
from tests.support.many_plans import launch_together
from tests.support.project import FIXED, Project, final_weights, log_lines, merged

CACHED = Settings(device="cpu", encoder_cache=True)
NO_BUILD = ("return (Outside if", "raise ImportError('no runtime')\n        return (Outside if")

# The made-up clips of planning are silent or quiet.
REFUSES_CLIPS = ("(self, wave):\n", "(self, wave):\n        assert wave.std() < 0.1, 'too loud'\n")


def own_stage(project, name="pitch", edit=("", ""), kind="Pitch", **changes):
    code = Path(pitch_task.__file__).read_text()
    assert edit[0] in code
    (folder := project.folder / name).mkdir(exist_ok=True)
    (folder / "pitch.py").write_text(code.replace(*edit))
    if not (folder / "mix.npy").exists():
        np.save(folder / "mix.npy", np.random.default_rng(0).normal(0, 0.1, (6, 80)).astype("float32"))
    values = {
        "task": f"pitch:{kind}",
        "task_args": {"weights": "./mix.npy"},
        "data": {"train": str(project.assets / "train.jsonl")},
        "batch_size": 11,
        "max_steps": 2,
        "learning_rate": 0.1,
        "schedule": "constant",
        "max_grad_norm": 0,
        "output_dir": "run",
    }
    (folder / "stage.yaml").write_text(json.dumps(merged(values, changes), indent=1))
    return folder / "stage.yaml"


def features_of(file, module):
    wave = soundfile.read(file, dtype="float32")[0]
    return module(torch.tensor(np.pad(soxr.resample(wave, 16_000, 8_000), (0, 1))[: -(-len(wave) // 2)])).detach()


def in_folders(project):
    for number in range(4):
        (folder := project.folder / "clips" / ("low", "high")[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(project.assets / f"{number}.wav", folder)
    (project.folder / "frames.txt").write_text("7 30")
    return [str(project.folder / "clips"), str(project.folder / "frames.txt")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, assets):
    project, outside = Project(tmp_path_factory.mktemp("parts"), assets), {"outside": True}
    noise = {"noise": {"path": str(project.folder / "clips"), "snr": [0], "probability": 1}}
    mixed = {"train": in_folders(project), "augment": {"speed": [0.9, 1]}, "eval": str(project.folder / "frames.txt")}
    stages = {
        "cached": own_stage(project, "cached", task_args=outside),
        "again": own_stage(project, "cached", task_args=outside, output_dir="again").rename(
            project.folder / "cached/again.yaml"
        ),
        "uncached": own_stage(project, "uncached", task_args=outside | {"gives": "sound"}),
        "noisy": own_stage(project, "noisy", task_args=outside, data={"augment": noise}),
        "mixed": own_stage(project, "mixed", kind="InFolders", task_args={"gives": "text"}, data=mixed),
        "no clips": own_stage(project, "no clips", NO_BUILD, "InFolders", data={"train": mixed["eval"]}),
    }
    own_stage(project, "cached", task_args=outside)
    plans = {
        name: project.plan(stage, optimizer="sgd", encoder_cache=name != "uncached", **FIXED)
        for name, stage in stages.items()
    }
    output = launch_together(list(plans.values()))
    assert all(plan.run.finished for plan in plans.values()), output
    return plans


def run_command(*arguments):
    """Run a command in this process, and return what it printed."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_cached_and_uncached_features_train_as_a_plain_loop(runs, assets):
    module = pitch_task.Outside(80, runs["cached"].stage.task_args["weights"])
    rows = [json.loads(line) for line in (assets / "train.jsonl").read_text().splitlines()]
    clips = [(features_of(assets / row["audio"], module), "high" in row["response"]) for row in rows]
    torch.manual_seed(0)
    model = pitch_task.Pitch().build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        torch.cat([(model(features) - float(label)).square() for features, label in clips]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for name in ("cached", "again", "uncached"):
        torch.testing.assert_close(final_weights(runs[name].run.path), model.state_dict(), atol=1e-5, rtol=0)
    encoded = {name: [it["encoded"] for it in log_lines(plan.run.path, "cache")] for name, plan in runs.items()}
    assert encoded == {"cached": [11], "again": [0], "uncached": [], "noisy": [], "mixed": [8], "no clips": []}
    assert runs["cached"].cache_bytes == sum(features.nbytes for features, _ in clips)
    noisy, clean = (log_lines(runs[name].run.path)[0]["loss"] for name in ("noisy", "cached"))
    assert noisy != pytest.approx(clean, rel=1e-3)
    assert [name for name, plan in runs.items() if "runs on the CPU" in str(plan.notes)] == ["uncached", "noisy"]


def test_a_front_end_is_planned_at_the_longest_clip_whatever_the_sizes_are(runs, project):
    longest = max(soundfile.info(project.assets / f"{number}.wav").frames for number in range(tiny.ROWS))
    assert runs["cached"].memory.phases["encoding"] > 4 * longest // 2
    assert any("front end cannot be traced" in note for note in runs["mixed"].notes)
    assert not any("traced" in note for note in runs["cached"].notes)
    file = load_stage(own_stage(project, data={"max_seconds": 20}), need_data=False)
    source = load_profile("1x8g", ["profile.micro_batch_size=2"])
    (planned,) = plan_stages([file], source, rehearse=False, dry_run=True, no_data=True)
    assert planned.plan.cache_bytes == 2 * 11 * 2000 * 6 * 4


def test_the_cache_changes_with_the_features_and_with_nothing_else(project):
    def store(name="pitch", edit=("", ""), weights=project.folder / "pitch/mix.npy", **changes):
        arguments = {"task_args": {"weights": str(weights)}}
        stage = load_stage(own_stage(project, name, edit, **merged(arguments, changes))).stage
        return open_task(stage).options.cache(CACHED).shards.folder

    first, outside = store(), store(task_args={"outside": True})
    assert store("elsewhere", task_args={"gives": "text"}, learning_rate=1.0) == first
    stores = [first, outside, store("edited", (".abs()", ".abs().clamp(max=9)")), store(weights="")]
    stores.append(store(weights="", task_args={"window": 40}))
    weights = np.load(path := project.folder / "pitch/mix.npy")
    np.save(path, weights * np.float32(1.00001))
    stores.append(store())
    np.save(path, weights[::-1])
    stores.append(store(task_args={"outside": True}))
    assert len(set(stores)) == len(stores)
    np.save(path, weights * np.float32(1.000001))  # as another node's processor would round
    assert store(task_args={"outside": True}) == outside


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("self.window, WIDTH", "self.window + 1, WIDTH"), r"front end gave \(\d+, 6\) for .* `shape` says \(\d+, 6\)"),
        (("samples // self.window, WIDTH", "samples / self.window, WIDTH"), "`shape` gave"),
        (("samples // self.window, WIDTH", "samples // 4000, WIDTH"), r"train.jsonl:\d+: the clip is too short"),
        (("Front(*self.front_end)", "Bands(80, None)"), "`frozen_front_end` gave a Bands"),
        (REFUSES_CLIPS, r"pitch.py:\d+: AssertionError: too loud, for the clip .*\d.wav"),
        (NO_BUILD, r"pitch.py:\d+: ImportError: no runtime"),
    ],
)
def test_a_mistake_in_a_front_end_is_named(project, edit, expected):
    with pytest.raises(LowresError, match=expected):
        list(check_rules(load_stage(own_stage(project, edit=edit))))


def test_the_contract_and_fetch_cover_the_front_end(project):
    random = own_stage(project, "random", (".abs()", ".abs() + torch.rand(())"))
    assert "other features" in next(it.problem for _, it in check_rules(load_stage(random)) if it)
    assert not any(dict(check_rules(load_stage(own_stage(project)))).values())
    with pytest.raises(LowresError, match="no runtime"):
        fetch_stage(load_stage(own_stage(project, "clips only", NO_BUILD)), print)
    without = load_stage(own_stage(project, "none", NO_BUILD, "InFolders", data={"train": in_folders(project)[1]}))
    fetch_stage(without, print)
    assert not any(dict(check_rules(without)).values())


def test_clips_from_examples_are_checked_as_a_manifests(project):
    files = in_folders(project)

    def read(**keys):
        stage = own_stage(project, kind="InFolders", data={"train": files} | keys)
        return open_task(load_stage(stage).stage).read("train")

    stereo = np.stack([tiny.tone(2), -tiny.tone(2)], 1)
    soundfile.write(project.folder / "clips/low/long.wav", stereo, 16_000)
    (project.folder / "clips/high/broken.wav").write_text("no audio")
    assert "clips:3: cannot read the audio" in str(read().refusal())
    assert "clips:6: the clip lasts 2.00 s" in str(read(bad_rows="skip", max_seconds=1).refusal())
    keys = {"bad_rows": "skip", "max_seconds": 1, "too_long": "truncate", "channel": 0}
    rows = (data := read(**keys)).index.take(np.arange(len(data.index)))
    assert [row["row"] for row in rows] == [1, 2, 4, 5, 6, 1, 2]
    assert [row["sizes"] for row in rows[-3:]] == [[100], [7], [30]]
    assert rows[4]["clips"][0]["channel"] == 0
    # Another label makes other data, though the clips and their order are the same.
    (project.folder / "clips/low").rename(project.folder / "clips/lower")
    assert read(**keys).content != data.content
    with pytest.raises(LowresError, match=r"`data.max_seconds` is for .* no clips"):
        read(train=files[1], max_seconds=1)


def test_an_example_may_be_a_part_of_its_file(project):
    def read(times):
        edit = ('{"audio": ', f'{{"start": 7, {times}, "audio": ')
        stage = own_stage(project, times, edit, "InFolders", data={"train": in_folders(project)[0]})
        return open_task(load_stage(stage).stage).read("train").index.take(np.arange(4))

    clips = [row["clips"][0] for row in read('"offset": 0.02, "duration": np.float32(0.125)')]
    assert {(clip["start"], clip["samples"]) for clip in clips} == {(320, 2000)}
    with pytest.raises(LowresError, match=r"clips:1: .*`offset`"):
        read('"offset": "soon"')


def test_scores_and_exports_come_from_the_trained_model_after_a_move(runs, assets, tmp_path):
    plan, clip = runs["cached"], assets / "1.wav"
    weights = final_weights(plan.run.path)
    features = features_of(clip, pitch_task.Outside(80, plan.stage.task_args["weights"]))
    expected = (features @ weights["1.weight"].T + weights["1.bias"]).mean().item()
    run = plan.run.path.parent.rename(tmp_path / "moved") / "run"
    try:
        model = lowres.load(run, trust_remote_code=True)
        assert model.generate([clip, soundfile.read(clip)[0]]) == pytest.approx([expected] * 2, abs=1e-5)
        assert float(run_command("generate", run, clip, "--trust-remote-code")) == model.generate(clip)
        run_command("generate", run, assets / "eval.jsonl", "--trust-remote-code", "--output", tmp_path / "out.jsonl")
        assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[1])["prediction"] == model.generate(clip)
        run_command("export", run, tmp_path / "export", "--format", "plain-json", "--trust-remote-code")
    finally:
        run.parent.rename(plan.run.path.parent)
    facts = json.loads((tmp_path / "export/model.json").read_text())
    assert facts == {"format": "plain-json", "training": False, "weight": weights["1.weight"].tolist()}


def test_generate_gets_a_manifests_text_and_goes_on_after_a_bad_clip(runs, assets, tmp_path, capsys):
    soundfile.write(tmp_path / "short.wav", tiny.tone(0.05), 16_000)
    clip = str(assets / "1.wav")
    rows = [{"audio": clip, "response": "high"}, {"audio": "short.wav", "response": "low"}, {"audio": clip}]
    manifest, output = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    with pytest.raises(LowresError, match="1 of 3 inputs"):
        run_command("generate", runs["mixed"].run.path, manifest, "--trust-remote-code", "--output", output)
    first, last = (json.loads(line)["prediction"].split(": ") for line in output.read_text().splitlines())
    assert (first[0], last[0], first[1]) == ("high", "None", last[1])  # the same score, so dropout is off


def test_sound_goes_to_new_wav_files(runs, assets, tmp_path):
    run, clip = runs["uncached"].run.path, Path(shutil.copy(assets / "1.wav", tmp_path))
    printed = run_command("generate", run, clip, clip, "--trust-remote-code", "--output", tmp_path / "out")
    assert [Path(line).name for line in printed.splitlines()] == ["1.wav", "1-2.wav"]
    samples, rate = lowres.load(run, trust_remote_code=True).generate(clip)
    assert soundfile.read(tmp_path / "out/1-2.wav") == (pytest.approx(samples, abs=1e-4), rate)
    with pytest.raises(LowresError, match="would overwrite"):
        run_command("generate", run, clip, "--trust-remote-code", "--output", tmp_path)
    assert clip.read_bytes() == (assets / "1.wav").read_bytes()


@pytest.mark.parametrize(
    ("name", "command", "expected"),
    [
        ("uncached", "generate CLIP", "generates sound"),
        ("cached", "generate CLIP --output OUT", "generates none"),
        ("cached", "generate CLIP --output x.srt", "--output cannot be"),
        ("cached", "generate CLIP --num-beams 2 --prompt x", "takes no --prompt or --num-beams"),
        ("cached", "export OUT", r"(?s)does not export to transformers.*--format onnx"),
        ("cached", "export OUT --format onnx --merge", "--merge is for adapters"),
    ],
)
def test_what_does_not_apply_is_refused(runs, assets, tmp_path, name, command, expected):
    verb, *words = ({"CLIP": assets / "1.wav", "OUT": tmp_path / "out"}.get(it, it) for it in command.split())
    with pytest.raises(LowresError, match=expected):
        run_command(verb, runs[name].run.path, *words, "--trust-remote-code")
    with pytest.raises(LowresError, match="--trust-remote-code"):
        run_command(verb, runs[name].run.path, *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (REFUSES_CLIPS, r"pitch.py:\d+: AssertionError: too loud, for the clip .*1.wav"),
        (("def generate", "def other"), "has no method `generate`"),
        (("else scores.mean()", "else scores"), "cannot use the Tensor that"),
        (("else scores.mean()", "else scores.mean() / 0"), r"1.wav: the task gave a score of -?inf"),
        (("nn.Linear(WIDTH, 1))", "nn.Linear(WIDTH, 1), nn.PReLU())"), r"did not train:\s+2.weight"),
    ],
)
def test_a_mistake_in_generate_is_named(runs, assets, tmp_path, edit, expected):
    folder = Path(shutil.copytree(runs["cached"].run.path.parent, tmp_path / "copy"))
    (folder / "pitch.py").write_text((folder / "pitch.py").read_text().replace(*edit))
    plan = folder / "run/plan.json"
    plan.write_text(plan.read_text().replace(str(runs["cached"].run.path.parent), str(folder)))
    with pytest.raises(LowresError, match=expected):
        lowres.load(folder / "run", trust_remote_code=True).generate(assets / "1.wav")
