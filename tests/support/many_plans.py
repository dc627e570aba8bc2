"""The real worker on many plans in one `accelerate launch`, since starting one costs far more than a tiny run."""

import json
import os
import subprocess
import sys
import traceback
import warnings
from pathlib import Path

from lowres.launch.configs import prepare_launch
from lowres.libraries import heavy_imports
from tests.support.forked import forking
from tests.support.project import REPOSITORY


def launch_together(plans, environment=None, extras=None):
    """The plans must agree on the number of processes, and on whether they use ZeRO.

    `extras` has a `cap` or a `pause_after` for the runs with given folder names, or a row to `ask` the trained model.
    """
    launches = [prepare_launch(plan, plan.run.path) for plan in plans]
    for launch in launches:
        launch.write()
        (launch.folder / "test.json").write_text(json.dumps((extras or {}).get(launch.folder.name, {})))
    first = launches[0]
    command = [*first.command[: first.command.index("--quiet")], "-m", __name__]
    command += [str(launch.folder) for launch in launches]
    environment = os.environ | forking() | first.environment | (environment or {})
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True, timeout=600)
    errors = [path.read_text() for launch in launches for path in launch.folder.glob("error.txt")]
    return done.stdout[-3000:] + done.stderr[-8000:] + "".join(errors)


def answer_and_export(run, row):
    """Writes a model's sound, or the first tokens of the answers of the run and, if lowres opens it, of its export."""
    import lowres
    from lowres.cli.export import export
    from lowres.run.folder import RunFolder
    from tests.support.families import MERGED_ONLY

    record = RunFolder(run).read_record()
    if record.task or record.model.codec:
        model = lowres.load(run, trust_remote_code=True)
        with warnings.catch_warnings(action="ignore"):
            samples, _ = model.generate(row["audio"]) if record.task else model.speak(**row)
        (run / "answers.json").write_text(json.dumps(samples.tolist()))
        return
    merge = "encoder" in record.learnt["train"] or (record.model.pretrained or "").endswith(MERGED_ONLY)
    export(run, run / "export", merge=bool(merge))
    folders = [run, *(path.parent for path in run.glob("export/lowres.json"))]
    with warnings.catch_warnings(action="ignore"):
        answers = [lowres.load(folder).generate(row["audio"], row["prompt"], max_new_tokens=3) for folder in folders]
    (run / "answers.json").write_text(json.dumps(answers))


def main():
    with heavy_imports():
        from accelerate.state import AcceleratorState, GradientState
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        from lowres.models.pretrained import silence_transformers
        from lowres.train.control import Control
        from lowres.train.stage_run import run

    silence_transformers()
    default_cap = os.environ.get("LOWRES_MEMORY_CAP", "")
    for folder in map(Path, sys.argv[1:]):
        print("starting", folder.name, flush=True)
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        if "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
            os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(folder / "deepspeed.json")
        control = Control()
        # What a launcher would have put in the environment of this run alone.
        extra = json.loads((folder / "test.json").read_text())
        control.pause_after = extra.get("pause_after", 0)
        os.environ["LOWRES_MEMORY_CAP"] = extra.get("cap", default_cap)
        try:
            engine = run(folder / "plan.json", control)
            if "ask" in extra:
                answer_and_export(folder, extra["ask"])
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc())
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                raise  # the other ranks are inside a collective
            continue
        engine.accelerator.wait_for_everyone()
    engine.close()


if __name__ == "__main__":
    main()
