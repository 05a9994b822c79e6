"""Multiple-choice accuracy on ARC-Easy, beside lm-evaluation-harness's on the same items and the same model.

    ACCEL_TRAINER_DATA=data python benchmarks/lm_scores.py --limit 150

Exits with 1 if the two disagree.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from common import real_data

TOLERANCE = 1e-3  # In nats, for the log-likelihood of a whole choice.
HARNESS_BATCH_SIZE = 32


class Scores(NamedTuple):
    accuracy: float
    accuracy_norm: float
    log_likelihoods: list[list[float]]  # Of each choice of each question.


def harness_scores(model: str, file: Path, batch_size: int = HARNESS_BATCH_SIZE) -> Scores:
    """`file` has the fields query, choices and gold."""
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    rows = [json.loads(line) for line in file.read_text().splitlines()]
    settings = {
        "task": "local",
        "custom_dataset": lambda **_: _as_test_split(rows),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "num_fewshot": 0,
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    peer = HFLM(model, backend="causal", dtype="float32", device="cpu", batch_size=batch_size)
    output = lm_eval.evaluate(peer, {"local": ConfigurableTask(config=settings)}, bootstrap_iters=0)
    results = output["results"]["local"]
    samples = sorted(output["samples"]["local"], key=lambda sample: sample["doc_id"])
    log_likelihoods = [[value for value, _ in sample["filtered_resps"]] for sample in samples]
    return Scores(results["acc,none"], results["acc_norm,none"], log_likelihoods)


def _as_test_split(rows: list[dict[str, Any]]) -> Any:
    import datasets

    return datasets.DatasetDict(test=datasets.Dataset.from_list(rows))


def our_scores(model: str, file: Path) -> Scores:
    """From the parts that `accel-trainer evaluate` uses, since that prints no log-likelihoods."""
    import numpy as np
    import torch

    from accel_trainer import Draw, Progress, RunMode, parse
    from accel_trainer.tasks.lm.config import LanguageModelConfig
    from accel_trainer.tasks.lm.task import LanguageModelTask

    task = LanguageModelTask(parse(LanguageModelConfig, ["--model.name", model, "--score.choices", str(file)]))
    task.run_mode = RunMode(training=False)
    (validation,) = task.extra_validation()
    built = task.build_model().eval()
    evaluator = validation.evaluator()
    count = len(validation.dataset)
    for first in range(0, count, validation.batch_size):
        indices = np.arange(first, min(first + validation.batch_size, count))
        with torch.no_grad():
            evaluator.update(built, validation.dataset.batch(Draw(indices, None, None, Progress(0, 0, 0))))
    state = evaluator.state()
    metrics = evaluator.compute([state])
    return Scores(metrics["choice_accuracy"], metrics["choice_accuracy_norm"], [state[i] for i in range(count)])


def largest_difference(ours: Scores, theirs: Scores) -> float:
    questions = zip(ours.log_likelihoods, theirs.log_likelihoods, strict=True)
    return max(abs(our - their) for pair in questions for our, their in zip(*pair, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--limit", type=int, help="score only the first questions")
    arguments = parser.parse_args()
    os.environ["HF_DATASETS_OFFLINE"] = "1"

    lines = real_data("text/arc_easy.jsonl").read_text().splitlines(keepends=True)[: arguments.limit]
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "questions.jsonl")
        file.write_text("".join(lines))
        ours = our_scores(arguments.model, file)
        theirs = harness_scores(arguments.model, file)

    print(f"{arguments.model}, {len(lines):,} questions\n\n| | acc | acc_norm |\n|---|---|---|")
    for name, scores in (("accel-trainer", ours), ("lm-evaluation-harness", theirs)):
        print(f"| {name} | {scores.accuracy:.4f} | {scores.accuracy_norm:.4f} |")
    difference = largest_difference(ours, theirs)
    print(f"\nThe largest difference in a choice's log-likelihood is {difference:.1e}.")
    if (ours.accuracy, ours.accuracy_norm) != (theirs.accuracy, theirs.accuracy_norm) or not difference <= TOLERANCE:
        sys.exit("They disagree.")


if __name__ == "__main__":
    main()
