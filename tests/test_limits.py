"""Absurd sizes and names: each is refused with a stated limit, or works."""

import json
import re

import pytest

from lowres.config.limits import LIMITS
from lowres.config.loading import load_profile, load_stage
from lowres.config.profile import Profile
from lowres.errors import LowresError
from lowres.tasks.audio_llm.task import AudioLlmTask
from tests.support.project import FIXED, set_flags

LONG = "x" * 300
DRY_RUN = ["launch", "--profile=cpu", "--dry-run", *set_flags(**FIXED)]


@pytest.mark.parametrize("key", LIMITS)
def test_a_number_may_reach_its_limit_but_not_pass_it(project, key):
    def load(value):
        if key in Profile.model_fields:
            return load_profile("cpu", [f"profile.{key}={value}"])
        weighted = json.dumps([{"path": str(project.assets / "train.jsonl"), "weight": value}])
        return load_stage(project.stage(), [f"data.train={weighted}" if "weight" in key else f"{key}={value}"])

    load(LIMITS[key])
    with pytest.raises(LowresError, match=f"^--set .*`{key}` is over its limit of {LIMITS[key]:,}"):
        load(LIMITS[key] + 1)


def test_memory_has_a_limit():
    with pytest.raises(LowresError, match="over the limit"):
        load_profile("cpu", [f"profile.memory={10**400}GiB"])


def test_a_huge_value_that_stands_for_no_limit_works(project):
    data = {"eval": str(project.assets / "eval.jsonl"), "max_tokens": 10**12, "max_seconds": 1e9}
    stage = project.stage(encoder="wav2vec2", data=data, eval={"metrics": ["wer"]}, batch_size=10**12)
    done = project.lowres(*DRY_RUN, stage, "--json", f"--set=profile.micro_batch_size={10**12}")
    assert json.loads(done.stdout)["fits"]


def test_audio_tokens_are_counted_as_far_as_the_llms_positions(project):
    stage = load_stage(project.stage(encoder="wav2vec2", llm="gpt2", data={"max_seconds": 100})).stage
    task = AudioLlmTask(stage, None)
    assert [task.builder.audio_tokens(samples) for samples in task.text_rules.most_samples[1:]] == list(range(1, 97))


def test_an_answer_has_a_limit_if_the_llm_has_none(project):
    task = AudioLlmTask(load_stage(project.stage(data={"max_tokens": 10**9})).stage, None)
    task.builder.llm.config.max_position_embeddings = 0
    with pytest.raises(LowresError, match="4,194,304 for a generated answer"):
        task.options.predictor.longest((1, 1, 1, 1))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--no-data --set=data.max_tokens=1000000000000", "tokens is over the limit of 4,194,304"),
        ("--no-data --set=data.max_seconds=1e12", "seconds is over the limit of 200,000"),
        ("--no-data --set=batch_size=70000 --set=profile.micro_batch_size=70000", "over the limit of 65,536"),
        ("--set=data.train=[{path: TRAIN, weight: 1e9}]", "an epoch has 11,000,000,000 examples"),
    ],
)
def test_what_is_too_large_to_plan_is_refused(project, flags, expected):
    flags = re.split(" (?=--)", flags.replace("TRAIN", str(project.assets / "train.jsonl")))
    assert expected in project.lowres(*DRY_RUN, project.stage(encoder="wav2vec2"), *flags, code=2).stderr


@pytest.mark.parametrize("flag", ["--batch-size", "--seq-len", "--lora-rank", "--devices"])
def test_estimates_flags_have_limits(project, flag):
    assert (
        f"{flag}` is over its limit"
        in project.lowres("estimate", project.assets / "llama", flag, 10**30, code=2).stderr
    )


@pytest.mark.parametrize("name", [LONG, f"new/{LONG}/run", "folder/" * 600], ids=["name", "in a new folder", "path"])
def test_a_long_path_in_a_stage_is_refused_at_its_line(project, name):
    changes = [{key: name} for key in ("output_dir", "init_from", "extends")]
    for change in (*changes, {"model": {"llm": name}}, {"data": {"train": name}}, {"data": {"audio_root": name}}):
        with pytest.raises(LowresError, match=r"stage.yaml:\d+: the path .* is too long"):
            load_stage(project.stage(**change))


def test_names_near_the_limit_and_long_text_are_not_mistaken(project):
    assert load_stage(project.stage(output_dir="x" * 255)).stage.output_dir.endswith("x" * 255)
    with pytest.raises(LowresError, match="there is no profile"):
        load_profile("x" * 255)
    path = project.folder / "task.yaml"
    values = {"task": "a:B", "task_args": {"text": f"a/{LONG}"}, "data": {"train": "."}, "output_dir": "run"}
    path.write_text(json.dumps(values))
    assert load_stage(path).stage.task_args == values["task_args"]
    with pytest.raises(LowresError, match="too long"):
        load_stage(path, [f"task={'x' * 255}:B"])


@pytest.mark.parametrize(
    "command",
    [
        "launch --profile=cpu {}",
        "profile show {}",
        "profile new {}",
        "init digits {}",
        "report {}",
        "export {} out",
        "run --profile=cpu {}",
    ],
)
def test_a_long_argument_is_refused(project, command):
    assert "too long for the file system" in project.lowres(*command.format(LONG).split(), code=2).stderr
