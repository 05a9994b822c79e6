"""An update of AGCRN and STG-NCDE at PEMS08's size and batch 64, against the tests' plain references.

Each measurement is a new process, so that its peak memory is its own. The inputs are synthetic.
"""

import argparse
import json
import resource
import sys
import time

from common import ROOT, spread, timed


def measure(name: str, version: str) -> dict[str, float]:
    import torch

    from accel_trainer.tasks.traffic.config import ForecasterConfig
    from accel_trainer.tasks.traffic.models.forecaster import Shape, find_forecaster

    sys.path.append(str(ROOT / "tests"))
    import traffic_references as references

    model = find_forecaster(name).build(ForecasterConfig(name), Shape(170), None)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def update(batch: int) -> float:
        inputs, truth = torch.randn(2, batch, 12, 170, 1)
        path = references.spline(inputs) if (name, version) == ("stgncde", "reference") else None  # Not timed.
        began = time.perf_counter()
        if version == "reference":
            forecast = references.stgncde(model, path, adjoint=True) if path else references.agcrn(model, inputs)
        else:
            forecast = model(inputs) if name == "agcrn" else model(inputs, torch.rand_like(inputs) > 0.01)
        (forecast - truth).abs().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    update(64 if name == "agcrn" else 1)
    repeats = 3 if name == "agcrn" else 1
    seconds = sum(update(64) for _ in range(repeats)) / repeats
    return {"seconds": seconds, "gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["agcrn", "stgncde"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one)))
        return
    versions = "ours", "reference"
    for name in options.models:
        rounds = [
            {v: json.loads(timed(__file__, "--one", name, v)[0]) for v in versions} for _ in range(options.repeats)
        ]
        for version in versions:
            seconds, gib = (spread([r[version][key] for r in rounds]) for key in ("seconds", "gib"))
            print(f"{name} {version}: {seconds} s, {gib} GiB")
        print(f"{name}: {spread([r['reference']['seconds'] / r['ours']['seconds'] for r in rounds])} times as fast")


if __name__ == "__main__":
    main()
