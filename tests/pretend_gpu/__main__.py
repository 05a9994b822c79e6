"""python tests/pretend_gpu COMMAND...  runs any command on the pretend GPUs."""

import os
import subprocess
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)
import pretend_gpu  # noqa: E402 (it is this folder)

if reason := pretend_gpu.obstacle():
    sys.exit(f"error: {reason}.")
sys.exit(subprocess.run(sys.argv[1:], env=os.environ | pretend_gpu.variables(), check=False).returncode)
