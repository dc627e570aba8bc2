"""The real worker on many plans in one `accelerate launch`, since starting one costs far more than a tiny run."""

import os
import subprocess
import sys
from pathlib import Path

from lowres.launch.configs import prepare_launch


def launch_together(plans, environment=None):
    """The plans must agree on the number of processes, and on whether they use ZeRO."""
    launches = [prepare_launch(plan, plan.run.path) for plan in plans]
    for launch in launches:
        launch.write()
    first = launches[0]
    command = [*first.command[: first.command.index("-m")], __file__, *(str(launch.folder) for launch in launches)]
    done = subprocess.run(
        command, env=os.environ | first.environment | (environment or {}), capture_output=True, text=True, timeout=600
    )
    return done.stdout[-3000:] + done.stderr[-8000:]


def main():
    from accelerate.state import AcceleratorState, GradientState
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    from lowres.models.pretrained import quieten_transformers
    from lowres.train import worker

    quieten_transformers()
    for folder in map(Path, sys.argv[1:]):
        print("starting", folder.name, flush=True)
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()
        if "ACCELERATE_DEEPSPEED_CONFIG_FILE" in os.environ:
            os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"] = str(folder / "deepspeed.json")
        engine = worker.run(folder / "plan.json")
        engine.accelerator.wait_for_everyone()
    engine.close()


if __name__ == "__main__":
    main()
