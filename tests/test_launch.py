"""The `lowres` command, from outside."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from lowres.errors import LowresError
from tests.support import tiny
from tests.support.project import FIXED, Project, final_weights, log_lines, set_flags


@pytest.fixture(scope="module")
def taught(tmp_path_factory, assets):
    """Two stages, after which the model tells two tones apart."""
    project = Project(tmp_path_factory.mktemp("taught"), assets)
    rows = [
        {"audio": str(assets / "0.wav"), "response": "low"},
        {"audio": str(assets / "9.wav"), "response": "high\ntone"},
    ]
    tiny.write_rows(project.folder / "two.jsonl", rows)
    shared = {"data": {"train": "two.jsonl", "prompt": "Pitch?"}, "learning_rate": 0.01}
    project.stage("one", train=["projector"], max_steps=40, **shared)
    project.stage("two", init_from="runs/one", max_steps=80, lora={"dropout": 0.05}, **shared)
    return project, project.lowres("launch", "--profile", "cpu", "one.yaml", "two.yaml")


def test_two_stages_train_and_the_second_goes_on_from_the_first(taught):
    project, done = taught
    one, two = (project.folder / "runs" / name for name in ("one", "two"))
    assert done.stdout == ""
    assert all(text in done.stderr for text in ("step 40/40", "step 80/80", "examples/s", "left"))
    assert {name.split(".")[0] for name in final_weights(one)} == {"projector"}
    assert {name.split(".")[0] for name in final_weights(two)} == {"projector", "llm"}
    assert log_lines(two)[0]["loss"] == pytest.approx(log_lines(one)[-1]["loss"], rel=0.02)
    assert log_lines(two)[-1]["loss"] < log_lines(one)[0]["loss"] / 2


def test_generate_answers_one_clip_a_line(taught):
    project, _ = taught
    done = project.lowres("generate", "runs/two", *(project.assets / name for name in ("9.wav", "0.wav", "9.wav")))
    assert done.stdout == "high\\ntone\nlow\nhigh\\ntone\n"


def test_eval_measures_a_run_over_two_ranks_and_saves_its_answers(taught, tmp_path):
    project = Project(shutil.copytree(taught[0].folder, tmp_path / "moved"), taught[0].assets)
    (project.folder / "test.csv").write_text(
        f"audio,text\n{project.assets}/9.wav,High note.\n{project.assets}/0.wav,Low!\n"
    )
    done = project.lowres("eval", "runs/two", "--data", "test.csv", "--json", "--set", "profile.devices=2")
    metrics = json.loads(done.stdout)
    assert metrics.pop("loss") > log_lines(project.folder / "runs" / "two")[-1]["loss"]
    assert [metrics[name] for name in ("wer", "cer", "exact_match")] == pytest.approx([1 / 3, 2 / 12, 0.5])
    saved = map(json.loads, (project.folder / "runs/two/predictions/test.jsonl").read_text().splitlines())
    assert [(line["row"], line["prediction"]) for line in saved] == [(2, "high\ntone"), (3, "low")]
    assert "pass --data FILE" in project.lowres("eval", "runs/two", code=2).stderr


def test_generate_keeps_a_line_for_a_bad_clip(taught):
    project, _ = taught
    done = project.lowres("generate", "runs/two", "gone.wav", project.assets / "0.wav", code=2)
    assert (done.stdout, "gone.wav: no such audio file" in done.stderr) == ("\nlow\n", True)
    assert "no finished run" in project.lowres("generate", "runs/none", "a.wav", code=2).stderr


def test_finished_stages_are_skipped_on_any_profile(taught):
    project, _ = taught
    before = {path: path.read_bytes() for path in (project.folder / "runs").rglob("*.*")}
    done = project.lowres("launch", "--profile", "4x24g", "--cpu", "one.yaml", "two.yaml")
    assert done.stderr.count("skipped") == 2
    assert {path: path.read_bytes() for path in (project.folder / "runs").rglob("*.*")} == before


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("two.yaml", '"max_steps": 80', '"max_steps": 81', r"`max_steps` is 81 \(it was 80\)"),
        ("two.jsonl", '"low"', '"deep"', "training data has changed"),
        ("one.yaml", '"runs/one"', '"runs/one", "seed": 1', r"`seed` is 1"),
    ],
)
def test_a_moved_run_is_known_and_a_changed_one_is_refused(taught, tmp_path, file, old, new, problem):
    project = Project(shutil.copytree(taught[0].folder, tmp_path / "moved"), taught[0].assets)
    stages = [project.folder / "one.yaml", project.folder / "two.yaml"]
    assert all(plan.run.finished for plan in project.plans(*stages, dry_run=False, **FIXED))
    (project.folder / file).write_text((project.folder / file).read_text().replace(old, new))
    with pytest.raises(LowresError, match=problem):
        project.plans(*stages, dry_run=False, **FIXED)


def test_restart_sets_the_old_run_aside_and_nothing_else(taught, tmp_path):
    project = Project(shutil.copytree(taught[0].folder, tmp_path / "moved"), taught[0].assets)
    run = project.folder / "runs" / "one"
    (run / "notes.txt").write_text("mine")
    before = final_weights(run)
    project.lowres("launch", "--profile", "cpu", "one.yaml", "--set", "max_steps=2", "--restart")
    assert (len(log_lines(run)), len(log_lines(run / "set-aside" / "1"))) == (2, 40)
    torch.testing.assert_close(final_weights(run / "set-aside" / "1"), before, rtol=0, atol=0)
    assert (run / "notes.txt").read_text() == "mine"


def test_a_machine_without_the_gpus_is_told_of_cpu(project):
    assert "--cpu" in project.lowres("launch", "--profile", "4X24G", project.stage(), code=3).stderr
    assert not (project.folder / "runs").exists()


def test_json_prints_only_plans_and_needs_no_weights(project):
    for name in ("whisper", "llama"):
        shutil.copytree(project.assets / name, project.folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
    models = {"encoder": project.folder / "whisper", "llm": project.folder / "llama"}
    stages = project.stage("one", train=["projector"], **models), project.stage("two", init_from="runs/one", **models)
    done = project.lowres("launch", "--profile", "2x32g-v100", *stages, "--dry-run", "--json", "--dump", "dump")

    plans = [json.loads(line) for line in done.stdout.splitlines()]
    projector, adapters = 128 * 64 + 64 + 64 * 64 + 64, 2 * 4 * (64 + 64 + 64 + 32)
    assert [plan["parameters"]["trainable"] for plan in plans] == [projector, projector + adapters]
    assert [(plan["world_size"], plan["dtype"]) for plan in plans] == [(2, "fp16")] * 2
    assert plans == [json.loads((project.folder / "dump" / name / "plan.json").read_text()) for name in ("one", "two")]
    assert not (project.folder / "runs").exists()
    with pytest.raises(LowresError, match="holds no weights"):
        project.plans(*stages, dry_run=False, **FIXED)


def test_the_printed_command_and_the_dump_are_what_a_launch_uses(tmp_path, assets):
    """The pasted command's processes start from nothing, and the launch's are forked."""
    project = Project(tmp_path / 'it\'s a $(folder); "é" #1', assets)
    project.folder.mkdir()
    arguments = [
        "launch",
        "--profile",
        "2x32g-v100",
        "--cpu",
        project.stage(),
        *set_flags(zero_stage=3, optimizer="sgd"),
    ]
    run, dump = project.folder / "runs" / "stage", project.folder / "dump"

    command = project.lowres(*arguments, "--dry-run", "--dump", dump).stdout.strip().splitlines()[-1]
    assert not run.exists()
    pasted = subprocess.run(["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert pasted.returncode == 0, pasted.stderr
    assert (run / "deepspeed.json").read_text() == (dump / "deepspeed.json").read_text()
    by_pasting = final_weights(run)

    run.rename(project.folder / "pasted")
    project.lowres(*arguments)
    for name in ("plan.json", "deepspeed.json", "accelerate.yaml"):
        assert (run / name).read_text() == (dump / name).read_text().replace("/dump/", "/runs/stage/")
    torch.testing.assert_close(final_weights(run), by_pasting, rtol=0, atol=0)


def test_a_gpu_profile_is_rehearsed_on_four_processes(project):
    done = project.lowres("launch", "--profile", "4x24g", "--cpu", project.stage())
    (start,) = log_lines(project.folder / "runs" / "stage", "start")
    assert (start["engine"], start["world_size"], start["backend"]) == ("DDP", 4, "gloo")
    assert "in fp32 where the profile has bf16" in done.stderr
    assert len(log_lines(project.folder / "runs" / "stage")) == 4


def test_a_worker_refuses_an_engine_that_silently_fell_back(project):
    # With this variable, accelerate drops DeepSpeed for plain DDP and says nothing.
    variables = {"ACCELERATE_USE_CPU": "true"}
    arguments = ["launch", "--profile", "cpu", project.stage(), *set_flags(devices=2, zero_stage=2)]
    assert "the plan is for ZeRO-2" in project.lowres(*arguments, code=1, variables=variables).stderr
    assert not (project.folder / "runs" / "stage" / "final").exists()


def test_init_copies_a_recipe_that_loads_and_overwrites_nothing(project):
    from lowres.config.loading import load_stage

    project.lowres("init", "sounds", "mine")
    subprocess.run([sys.executable, project.folder / "mine" / "prepare.py"], check=True)
    first, second = (load_stage(project.folder / "mine" / f"stage{number}.yaml").stage for number in (1, 2))
    assert second.init_from == first.output_dir
    (project.folder / "mine" / "stage1.yaml").write_text("edited")
    assert "exist already" in project.lowres("init", "sounds", "mine", code=2).stderr
    assert (project.folder / "mine" / "stage1.yaml").read_text() == "edited"
    assert "did you mean `digits`" in project.lowres("init", "digit", code=2).stderr
