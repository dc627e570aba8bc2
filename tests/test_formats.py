"""What earlier releases stored must still open. Never edit a fixture: add a folder for a new format version."""

import json
import re
import shutil
import wave
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import lowres
from lowres.config.loading import load_profile, load_stage
from lowres.config.stage import DataSpec
from lowres.data.checking import check
from lowres.data.decoders import AudioHeader
from lowres.data.recording_tables import read_table
from lowres.data.rows import AudioSource
from lowres.data.shards import Shards
from lowres.errors import LowresError
from lowres.launch.planning import plan_stages
from lowres.plan.plan import Plan
from lowres.run.base_models import folder_contents
from lowres.run.checkpoints import Checkpoint, State
from lowres.run.exports import SETTINGS_FILE, exported_settings
from lowres.run.folder import ModelRecord, RunFolder, read_stored
from lowres.run.saved_model import SavedModel
from lowres.train.checkpoints import OpenCheckpoint
from tests.support import tiny
from tests.support.project import REPOSITORY, Project

V1 = Path(__file__).parent / "fixtures" / "v1"


@pytest.fixture
def stored(tmp_path, assets):
    """The fixture as a user's folder. It lists the tensors' names and shapes, so that no weights are kept."""
    folder = shutil.copytree(V1, tmp_path / "v1")
    for path in folder.rglob("*.*"):
        path.write_text(path.read_text().replace("/ASSETS", str(assets)).replace("/PROJECT", str(folder)))
    shapes = json.loads((folder / "tensors.json").read_text())
    save_file({name: torch.zeros(shape) for name, shape in shapes.items()}, RunFolder(folder / "run").weights)
    return Project(folder, assets)


def test_a_finished_run_is_still_known_as_finished(stored):
    profile = str(stored.folder / "profile.yaml")
    assert stored.plan(stored.folder / "stage.yaml", profile=profile, dry_run=False).run.finished


def test_a_finished_run_still_starts_a_stage_and_answers(stored):
    assert stored.plan(stored.stage(init_from="run")).record.lora.alpha == 8
    with pytest.warns(UserWarning, match="cut at the token limit"):
        assert lowres.load(stored.folder / "run").generate(stored.assets / "0.wav", max_new_tokens=3)


def test_an_export_still_opens(tmp_path, assets):
    folder = shutil.copytree(V1.with_name("export-v1"), tmp_path / "export")
    for part, model in (("encoder", "whisper"), ("llm", "llama")):
        shutil.copytree(assets / model, folder / part)
    save_file(
        {"projector.output.weight": torch.zeros(64, 128), "projector.output.bias": torch.ones(64)},
        folder / "weights.safetensors",
    )
    with pytest.warns(UserWarning, match="cut at the token limit"):
        assert lowres.load(folder).generate(tiny.tone(0.5))


def test_a_plan_still_opens(stored):
    plan = read_stored(Plan, stored.folder / "run" / "plan.json")
    assert (plan.zero_stage, plan.stage) == (2, load_stage(stored.folder / "stage.yaml").stage)
    assert (plan.compile, plan.flash_attention, plan.clips_at_a_time) == (False, False, 1)


def test_a_plan_of_version_2_still_opens():
    plan = read_stored(Plan, V1.with_name("plan-v2") / "plan.json")
    assert (plan.format_version, plan.compile, plan.flash_attention, plan.clips_at_a_time) == (2, False, True, 16)


def test_a_plan_of_version_4_still_opens():
    plan = read_stored(Plan, V1.with_name("plan-v4") / "plan.json")
    assert (plan.format_version, plan.layer_streaming, plan.time.steps) == (4, 1, 4)
    assert (plan.alternative.quantization, plan.deepspeed) == ("nf4", {"wall_clock_breakdown": True})


def test_a_plan_of_version_6_still_opens():
    plan = read_stored(Plan, V1.with_name("plan-v6") / "plan.json")
    data = plan.stage.data
    assert (plan.scored_by, plan.stage.eval.normalizer, data.eval_split_by) == (["prompt"], "none", "prompt")
    assert (data.augment.speed, data.augment.noise.snr, plan.stage.eval.at_start) == ([0.9, 1], [5, 20], True)


def test_a_plan_of_version_7_still_opens():
    (source,) = read_stored(Plan, V1.with_name("plan-v7") / "plan.json").stage.data.sources("train")
    assert (source.encoding, source.channel, source.format) == ("cp1252", 0, "speechbrain")
    assert (source.columns.response, source.columns.time_unit) == (["a", "b"], "samples")


def test_an_exports_settings_still_open_and_cannot_let_code_run(tmp_path):
    stored = json.loads((V1.with_name("export-settings-v1") / SETTINGS_FILE).read_text())
    changed = stored | {"data": stored["data"] | {"allow_commands": True}}
    (tmp_path / SETTINGS_FILE).write_text(json.dumps(changed))
    assert exported_settings(tmp_path) == {key: stored[key] for key in ("model", "data", "eval")}


def test_a_whisper_run_still_opens():
    folder = V1.with_name("whisper-v3")
    plan, record = read_stored(Plan, folder / "plan.json"), read_stored(ModelRecord, folder / "model.json")
    assert (plan.format_version, plan.stage.train, plan.stage.data.empty_responses) == (
        5,
        ["encoder", "decoder"],
        "keep",
    )
    assert (record.format_version, record.model.language, record.encoder.lora.rank) == (3, "de", 2)
    labels = {"languages": ["de"], "tasks": ["transcribe"], "suppressed_tokens": [7, 8], "silence": True}
    assert record.labels.model_dump() == labels


def test_a_run_with_checksums_still_opens(tmp_path):
    folder = V1.with_name("run-v2")
    plan, state = read_stored(Plan, folder / "plan.json"), read_stored(State, folder / "state.json")
    record = read_stored(ModelRecord, folder / "model.json")
    assert (plan.format_version, plan.extends_run, plan.stage.eval.patience) == (3, True, 1)
    assert (state.format_version, state.needs_init_from, state.progress.evaluations_since_best) == (2, False, 0)
    assert (record.format_version, record.stopped_by_patience, record.fingerprint) == (2, 1, "9fe1d8c7536f5227")
    (table := tmp_path / "recordings.arrow").write_bytes(bytes.fromhex((folder / "recordings.hex").read_text()))
    assert read_table(table)[AudioSource("0.wav")].header == AudioHeader(10553, 16_000, 1, False)


def test_checksums_stay_as_runs_have_recorded_them(project):
    """The files are written byte by byte, so that no library's version affects them."""
    header = b'{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'
    (model := project.folder / "model").mkdir()
    (weights := model / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"ab")
    (model / "config.json").write_text("{}")
    with wave.open(str(project.folder / "a.wav"), "wb") as clip:
        clip.setparams((1, 2, 16_000, 0, "NONE", ""))
        clip.writeframes(bytes(range(256)) * 20)
    rows = tiny.write_rows(project.folder / "rows.jsonl", [{"audio": "a.wav", "prompt": "?", "response": "low"}])
    found = folder_contents("model", model) | {
        "data": check(DataSpec(train=str(rows)), "train").content,
        "tensors": SavedModel.of_files(model, RunFolder(model), None, [weights]).checksum,
    }
    assert found == {
        "model": "4a9805667590d450e9fa93c8002fae06",
        "model.config": "ba4b4c01512909e214270a4f23ef856e",
        "data": "4a1fe5b77ca7a16958db77f0cdc91252",
        "tensors": "38760eabb666e8e61ee628a17c4090cc",
    }


def test_a_checkpoint_still_opens(tmp_path):
    checkpoint = Checkpoint(shutil.copytree(V1.with_name("checkpoint-v1"), tmp_path / "step-3"))
    tensors = bytes.fromhex((checkpoint.path / "tensors-0.hex").read_text())
    (checkpoint.path / "tensors-0.safetensors").write_bytes(tensors)
    checkpoint.verify()
    saved = OpenCheckpoint(checkpoint)
    assert (saved.state.progress.step, saved.state.counters.optimizer_steps) == (3, 2)
    assert saved.tensor("projector.output.bias", "exp_avg").tolist() == [2, -1]


def test_a_cache_shard_still_opens(tmp_path):
    (tmp_path / "a.safetensors").write_bytes(bytes.fromhex((V1.with_name("cache-v1") / "shard.hex").read_text()))
    shards = Shards(tmp_path)
    shards.refresh()
    assert shards.get("clip").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_run_from_before_grouping_differs_from_a_grouped_one(stored):
    file = load_stage(stored.folder / "stage.yaml", ["data.group_by_audio=true"])
    with pytest.raises(LowresError, match=r"`data\.group_by_audio` is True"):
        plan_stages([file], load_profile(str(stored.folder / "profile.yaml")), rehearse=False, dry_run=False)


@pytest.mark.parametrize(
    ("file", "text", "problem"),
    [
        ("model.json", '{"format_version": 99}', "upgrade lowres"),
        ("model.json", '{"format_version": 1, "mo', "damaged"),
        ("model.json", "[]", "damaged"),
        ("weights.safetensors", "cut short", "damaged"),
    ],
)
def test_a_newer_or_damaged_run_is_named(stored, file, text, problem):
    (stored.folder / "run" / "final" / file).write_text(text)
    with pytest.raises(LowresError, match=f"{file}(.|\n)*{problem}"):
        stored.plan(stored.stage(init_from="run"))


def test_the_yaml_in_the_manual_and_the_recipes_loads(tmp_path):
    stages = re.findall("```yaml\n(.*?)```", (REPOSITORY / "docs" / "stages.md").read_text(), re.DOTALL)
    for number, text in enumerate((it for it in stages if "output_dir" in it), start=1):
        (tmp_path / f"stage{number}.yaml").write_text(text)
    files = [*tmp_path.glob("*.yaml"), *REPOSITORY.glob("recipes/*/stage*.yaml")]
    assert len([load_stage(file, need_data=False) for file in files]) >= 17
    (profile,) = re.findall("```yaml\n(.*?)```", (REPOSITORY / "docs" / "profiles.md").read_text(), re.DOTALL)
    (tmp_path / "profile.yml").write_text(profile)
    assert load_profile(str(tmp_path / "profile.yml")).profile.devices == 2
