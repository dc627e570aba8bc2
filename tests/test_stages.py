"""What one stage may take from another, checked before anything trains."""

import pytest

from lowres.config.loading import load_profile, load_stage
from lowres.errors import LowresError
from lowres.launch.planning import plan_stages
from lowres.launch.stage_order import check_sequence
from lowres.run.folder import RunFolder
from lowres.run.own_files import remove_unsaved_logs
from tests.support.project import FIXED


def two_stages(project, second, first=None):
    return project.stage("first", **(first or {})), project.stage("second", init_from="runs/first", **second)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        (
            {"model": {"projector": {"stack": 2}}},
            r"projector.hidden.weight: stored as \(64, 128\), but here \(64, 64\)",
        ),
        ({"model": {"projector": {"type": "linear"}}}, "projector.hidden.bias: .* not in this model"),
        ({"lora": {"targets": ["q_proj"]}}, "v_proj.lora_A.weight: .* not in this model"),
        ({"lora": {"rank": 2}}, "`lora.rank` is 2"),
        ({"lora": {"alpha": 1}}, "`lora.alpha` is 1"),
        ({"llm": "gpt2", "train": ["projector"]}, "matches no linear layer"),
    ],
)
def test_a_tensor_that_does_not_match_is_an_error(project, changes, problem):
    with pytest.raises(LowresError, match=problem) as caught:
        project.plans(*two_stages(project, changes), **FIXED)
    assert "second.yaml:" in caught.value.where


def test_adapters_stay_when_a_later_stage_freezes_them(project):
    first, second = project.plans(*two_stages(project, {"train": ["projector"]}, {"lora": {"alpha": 3}}), **FIXED)
    assert second.record.lora == first.record.lora
    assert second.parameters.total == first.parameters.total
    assert second.parameters.trainable == 128 * 64 + 64 + 64 * 64 + 64


def test_a_later_stage_may_add_targets_and_leave_the_rest_unsaid(project):
    stages = two_stages(project, {"lora": {"targets": ["q_proj", "k_proj", "v_proj"]}}, {"lora": {"alpha": 3}})
    first, second = project.plans(*stages, **FIXED)
    assert second.record.lora.alpha == 3
    assert second.parameters.trainable - first.parameters.trainable == 2 * 4 * (64 + 32)


def test_a_change_that_shapes_do_not_show_is_noted(project):
    _, second = project.plans(*two_stages(project, {"model": {"encoder_window": "trim"}}), **FIXED)
    assert any("`model.encoder_window` is trim (it was full)" in note for note in second.notes)


@pytest.mark.parametrize(
    ("changes", "settings", "expected"),
    [
        ({"train": ["llm"]}, {}, "projector is random and stays frozen"),
        ({"epochs": 2}, {}, "`epochs` is ignored"),
        ({"warmup_steps": 9}, {}, "inside its warm-up"),
        ({}, {"quantization": "nf4"}, "lossy"),
    ],
)
def test_nothing_is_silent(project, changes, settings, expected):
    assert any(expected in note for note in project.plan(project.stage(**changes), **FIXED, **settings).notes)


def test_a_plain_stage_gets_only_the_note_on_serving(project):
    for settings in ({}, FIXED):
        (note,) = project.plan_alike(project.stage(), **settings).notes
        assert note.startswith("no export as gguf or vllm: llama.cpp and vLLM have no `mlp` projector")


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        ([{"tuning": "full"}], "requires `tuning: full`"),
        ([{"init_from": "runs/none"}], "no finished run"),
        ([{"init_from": "runs/0"}], "of this stage"),
        ([{"init_from": "runs/1"}, {}], "in order"),
        ([{}, {"output_dir": "runs/0"}], "also writes"),
        ([{"output_dir": "0.yaml"}], "is a file"),
    ],
)
def test_stages_that_cannot_follow_each_other_are_refused(project, stages, problem):
    files = [load_stage(project.stage(str(number), **changes)) for number, changes in enumerate(stages)]
    with pytest.raises(LowresError, match=problem) as caught:
        check_sequence(files, load_profile("cpu"), dry_run=False)
    assert ".yaml:" in caught.value.where


def test_a_dry_run_may_look_at_a_stage_before_its_parent_exists(project):
    files = [load_stage(project.stage(init_from="runs/none"))]
    check_sequence(files, load_profile("cpu"), dry_run=True)
    (planned,) = plan_stages(files, load_profile("cpu"), rehearse=False, dry_run=True)
    assert any("no finished run" in note for note in planned.notes)


def test_a_fresh_start_removes_only_what_a_run_has_logged(tmp_path):
    names = ["metrics.jsonl", "predictions/step-4.jsonl", "predictions/mine.csv", "best/final/mine.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    remove_unsaved_logs(RunFolder(tmp_path))
    assert [name for name in names if (tmp_path / name).exists()] == names[2:]
