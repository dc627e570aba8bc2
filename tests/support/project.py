"""A user's folder: stage files over the tiny models, and the `lowres` command."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file

from lowres.config.loading import load_profile, load_stage
from lowres.launch.planning import make_planner, plan_stages
from tests.support.forked import forking

REPOSITORY = Path(__file__).parents[2]
# Settings that leave the planner nothing to search for, which makes it several times as fast.
FIXED = {"micro_batch_size": 3, "gradient_checkpointing": False, "selective_checkpointing": False}


def merged(base, top):
    both = {key: merged(base[key], top[key]) for key in base.keys() & top.keys() if isinstance(top[key], dict)}
    return base | top | both


@dataclass
class Project:
    folder: Path
    assets: Path
    _planners: dict = field(default_factory=dict)
    _outputs: dict = field(default_factory=dict)

    def stage(self, name="stage", *, encoder="whisper", llm="llama", **changes):
        """11 rows in steps of 5, 5, 1 and 5: uneven over 2 ranks, and one step smaller than that."""
        values = {
            "model": {"encoder": str(self.assets / encoder), "llm": str(self.assets / llm), "projector": {"stack": 4}},
            "train": ["projector", "llm"],
            "lora": {"rank": 4, "dropout": 0.0},
            "data": {"train": str(self.assets / "train.jsonl"), "max_seconds": 1},
            "eval": {"metrics": ["loss"]},
            "batch_size": 5,
            "max_steps": 4,
            "learning_rate": 0.1,
            "max_grad_norm": 0,
            "output_dir": f"runs/{name}",
        }
        path = self.folder / f"{name}.yaml"
        path.write_text(json.dumps(merged(values, changes), indent=1))
        return path

    def plans(self, *stages, profile="cpu", dry_run=True, **settings):
        source = load_profile(profile, profile_overrides(**settings))
        files = [load_stage(stage) for stage in stages]
        return [planned.plan for planned in plan_stages(files, source, rehearse=False, dry_run=dry_run)]

    def plan(self, stage, **options):
        return self.plans(stage, **options)[0]

    def plan_alike(self, file, profile="cpu", **settings):
        """As `plan`, but stages that differ only in `output_dir` share a planner, whose traces take most of the time.

        Models and data must stay as they are. An `init_from` must have been planned this way, and need not have run.
        """
        source, stage = load_profile(profile, profile_overrides(**settings)), load_stage(file).stage
        key = stage.model_dump_json(exclude={"output_dir"}), source.profile.tuning
        if key not in self._planners:
            parent = stage.init_from and self._outputs[stage.init_from]
            self._planners[key] = make_planner(stage, source.profile.tuning, parent, no_data=False)
        plan, self._outputs[stage.output_dir] = self._planners[key].plan(source)
        return plan.changed(stage=stage)

    def lowres(self, *arguments, code=0, variables=None, env=None):
        """It is forked, with these `variables` added. Given a whole `env`, it and its workers start from nothing."""
        command = [sys.executable, "-m", "lowres", *map(str, arguments)]
        env = os.environ | forking() | (variables or {}) if env is None else env
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=400, env=env)
        assert done.returncode == code, done.stdout + done.stderr
        if code in (2, 3):
            assert "Traceback" not in done.stderr
        return done


def self_contained(folder, assets):
    """A project with its own copy of the models and the data, which its stages name by relative paths."""
    shutil.copytree(assets, folder / "assets")
    return Project(folder, Path("assets"))


def profile_overrides(**settings):
    return [f"profile.{key}={str(value).lower()}" for key, value in settings.items()]


def set_flags(**settings):
    return [word for assignment in profile_overrides(**settings) for word in ("--set", assignment)]


def final_weights(run):
    return load_file(Path(run) / "final" / "weights.safetensors")


def log_lines(run, event=None):
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if line.get("event") == event]
