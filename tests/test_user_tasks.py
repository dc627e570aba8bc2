"""A user's task and a user's script, with the mistakes that people make."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import lowres
from lowres.config.loading import load_stage
from lowres.config.settings import Settings
from lowres.errors import LowresError
from lowres.launch.task_check import check_rules
from lowres.launch.trainer_arguments import SETTINGS_VARIABLE, trainer_keywords
from lowres.run.rank_status import FOLDER_VARIABLE
from tests.support import trainer_script
from tests.support.project import REPOSITORY, final_weights, log_lines, set_flags

# The manual's own example.
TASK = re.search(r"```python\n(import .*?class Classifier.*?)```", (REPOSITORY / "docs/tasks.md").read_text(), re.S)[1]


def own_stage(project, *edits, **changes):
    code = TASK
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in code
        code = code.replace(old, new)
    (project.folder / "classifier.py").write_text(code)
    values = {
        "task": "classifier:Classifier",
        "task_args": {"labels": ["low", "a high tone that goes on", "two low tones", "high"]},
        "data": {"train": str(project.assets / "train.jsonl"), "eval": str(project.assets / "eval.jsonl")},
        "batch_size": 5,
        "max_steps": 2,
        "output_dir": "run",
    }
    (project.folder / "stage.yaml").write_text(json.dumps(values | changes, indent=1))
    return project.folder / "stage.yaml"


def test_workers_start_again_when_cublas_runs_out_of_memory(project):
    failure = 'raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")'
    in_worker = f"'{FOLDER_VARIABLE}' in __import__('os').environ"
    stage = own_stage(project)
    code = f"""
class Failing(Classifier):
    def loss(self, model, batch):
        if {in_worker} and len(batch["frames"]) > 3:
            {failure}
        return super().loss(model, batch)
"""
    (project.folder / "classifier.py").write_text(TASK + code)
    log = project.lowres("launch", "--profile", "cpu", stage, "--set", "task=classifier:Failing").stderr
    assert re.search(r"out of memory on 5 examples \(CUDA error: CUBLAS_STATUS_ALLOC_FAILED.*starting again", log)
    assert [line["step"] for line in log_lines(project.folder / "run")] == [1, 2]


NET = "nn.Linear(64, len(self.labels))"
LOGITS = 'model(batch["frames"])'


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (('reduction="sum"', 'reduction="mean"'), "`loss` is .* together, and .* one by one"),
        ((' * batch["weights"][..., None]', ""), "together, and .* one by one"),
        ((LOGITS, 'model(batch["frames"] + torch.rand(400))'), "the same examples gave losses"),
        ((LOGITS, 'model(batch["frames"] / 0)'), "(?s)not finite on.*train.jsonl:"),
        ((LOGITS, f"{LOGITS}.detach()"), r"no gradient reaches:\s+0.weight"),
        (
            (
                "nn.ReLU()",
                "nn.Flatten(0, 1), nn.BatchNorm1d(64)",
                LOGITS,
                f'{LOGITS}.unflatten(0, batch["weights"].shape)',
            ),
            "batch norm",
        ),
        (("def build(self):", "def build(self):\n        torch.seed()"), "different weights"),
        (("torch.zeros(sizes[0], 400)", "torch.zeros(1, 400)"), "and their dummy batch"),
        ((LOGITS, 'torch.stack([model(clip) for clip in batch["frames"]])'), "ZeRO-3 would hang"),
        (("(right.sum(), len(right))", "(right.float().mean(), 1)"), "of `accuracy` is .* together"),
    ],
)
def test_the_contract_check_names_a_mistake(project, edits, expected):
    problems = [violation.problem for _, violation in check_rules(load_stage(own_stage(project, *edits))) if violation]
    assert any(re.search(expected, problem) for problem in problems), problems


@pytest.mark.parametrize(
    ("edits", "changes", "expected"),
    [
        ((), {"task": "clasifier:Classifier"}, "stage.yaml:2.*there is no module `clasifier`"),
        ((), {"task": "classifier:Clasifier"}, "(?s)no Task called.*did you mean `Classifier`"),
        ((), {"task": "classifier"}, "my_module:MyTask"),
        ((), {"task_args": {"lables": []}}, "(?s)no argument `lables`.*did you mean `labels`"),
        ((), {"task_args": {"labels": 3}}, "`task_args.labels` cannot be `3`"),
        ((), {"task_args": {}}, "`task_args.labels` is missing"),
        ((), {"task_args": {"labels": ["low"]}}, "train.jsonl:2.*is not a label"),
        ((), {"train": ["llm"]}, "`train` does not go with `task`"),
        ((), {"eval": {"best": "acuracy"}}, "(?s)no metric `acuracy`.*did you mean `accuracy`"),
        (("def loss", "def los"), {}, "lacks loss"),
        (("def build(self):", "def build(self)"), {}, r"classifier.py:\d+: SyntaxError"),
        ((NET, "nn.Linear(64, undefined)"), {}, r"classifier.py:\d+: NameError"),
        ((NET, f"{NET}.half()"), {}, "are not fp32"),
        (("// 400,)", "/ 400,)"), {}, "train.jsonl:1: `sizes` gave"),
        (('reduction="sum"', 'reduction="none"'), {}, r"`loss` gave a tensor of shape \(3,\)"),
        (("(right.sum(), len(right))", "right.float().mean()"), {}, "a total and a count"),
    ],
)
def test_other_mistakes_are_told_with_their_place(project, edits, changes, expected):
    with pytest.raises(LowresError, match=expected):
        list(check_rules(load_stage(own_stage(project, *edits, **changes))))


def test_a_step_that_cannot_be_traced_is_measured(project):
    traced = project.plan(own_stage(project))
    (project.folder / "other").mkdir()
    project.folder /= "other"
    measured = project.plan(
        own_stage(
            project,
            "def loss(self, model, batch):",
            f"def loss(self, model, batch):\n        float({LOGITS}.detach().sum())",
        )
    )
    assert [note for note in measured.notes if "cannot be traced" in note and "measured on real batches" in note]
    assert not [note for note in traced.notes if "traced" in note]
    assert measured.budget.example_bytes[-1] == pytest.approx(traced.budget.example_bytes[-1], rel=0.3)


def test_a_task_is_checked_trained_and_evaluated_from_the_command_line(project):
    stage = own_stage(project, 'reduction="sum"', 'reduction="mean"', eval={"steps": 1, "best": "accuracy"})
    assert "one by one" in project.lowres("task", "check", stage, code=2).stdout
    assert "11 usable rows" in project.lowres("data", "check", stage).stdout
    shown = project.lowres("data", "show", stage, "--rows", 1, "--json").stdout
    assert (json.loads(shown)["row"], bool(json.loads(shown)["fields"])) == (1, True)
    assert "one by one" in project.lowres("launch", "--profile", "cpu", stage).stderr
    assert set(final_weights(project.folder / "run/best")) == {"0.weight", "0.bias", "2.weight", "2.bias"}
    assert "--trust-remote-code" in project.lowres("eval", "run", code=2).stderr
    assert "docs/tasks.md" in project.lowres("export", "run", "out", "--trust-remote-code", code=2).stderr
    metrics = json.loads(project.lowres("eval", "run", "--trust-remote-code", "--json").stdout)
    for name, value in log_lines(project.folder / "run", "eval")[-1]["metrics"].items():
        assert metrics[name] == pytest.approx(value)


def test_a_stock_trainer_script_runs_under_zero_2(project):
    flags = set_flags(devices=2, zero_stage=2, optimizer="sgd", micro_batch_size=3)
    own = ["--profile", "a b; $HOME"]
    project.lowres(
        "run", "--profile", "cpu", *flags, Path(trainer_script.__file__), project.assets / "llama", "out", *own
    )
    for rank in range(2):
        facts = json.loads((project.folder / f"out/rank{rank}.json").read_text())
        assert facts == {"engine": "DeepSpeedEngine", "zero_stage": 2, "ranks": 2, "micro_batch": 2, "rest": own}
    model = hf.AutoModelForCausalLM.from_pretrained(project.assets / "llama")
    optimizer, ids = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.tensor([row["labels"] for row in trainer_script.ROWS]),
    )
    for _ in range(2):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = hf.AutoModelForCausalLM.from_pretrained(project.folder / "out")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_a_script_gets_the_preflight_and_a_dry_run(project):
    script = trainer_script.__file__
    assert "needs 4 GPUs" in project.lowres("run", "--profile", "4x24g", script, code=3).stderr
    done = project.lowres("run", "--profile", "4x24g", "--dry-run", "--set", "profile.zero_stage=3", script)
    assert "distributed_type: DEEPSPEED" in done.stdout
    assert '"gradient_accumulation_steps": "auto"' in done.stdout
    assert "not planned" in done.stderr


def test_training_arguments_follow_the_profile(monkeypatch):
    with pytest.raises(LowresError, match="lowres run"):
        lowres.training_arguments()
    settings = Settings(device="cuda", world_size=4, dtype="fp16", micro_batch_size=8, optimizer="adamw_8bit")
    monkeypatch.setenv(SETTINGS_VARIABLE, settings.model_dump_json())
    found = trainer_keywords(48, {})
    assert (found["per_device_train_batch_size"], found["gradient_accumulation_steps"]) == (6, 2)
    assert (found["fp16"], found["bf16"], found["use_cpu"]) == (True, False, False)
    assert hf.training_args.OptimizerNames(found["optim"]).name == "ADAMW_BNB"
    with pytest.warns(UserWarning, match="the script's fp16=False is used"):
        assert not trainer_keywords(None, {"fp16": False})["fp16"]
    with pytest.raises(LowresError, match="multiple of 4"):
        trainer_keywords(50, {})
