import os
import subprocess
import sys
import tempfile

from tests.support.simulated_gpu import environment

card, *command = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.run(command, env=os.environ | environment(card, folder), check=False).returncode)
