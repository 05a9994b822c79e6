"""Train a causal language model: `accelerate launch recipes/lm.py`. `--help` lists the flags."""

import sys

from accel_trainer.cli import main

if __name__ == "__main__":
    main(["lm", *sys.argv[1:]])
