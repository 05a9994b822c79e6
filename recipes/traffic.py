"""Train a traffic forecaster: `accelerate launch recipes/traffic.py`. `--help` lists the flags."""

import sys

from accel_trainer.cli import main

if __name__ == "__main__":
    main(["traffic", *sys.argv[1:]])
