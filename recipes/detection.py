"""Train an object detector: `accelerate launch recipes/detection.py`. `--help` lists the flags."""

import sys

from accel_trainer.cli import main

if __name__ == "__main__":
    main(["detection", *sys.argv[1:]])
