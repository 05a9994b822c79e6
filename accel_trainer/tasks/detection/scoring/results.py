"""The files and pictures of a run's end, from what the best weights found."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from accel_trainer import Exhibits, Split, replace_file
from accel_trainer.tasks.detection.data.samples import Sample
from accel_trainer.tasks.detection.scoring import pictures
from accel_trainer.tasks.detection.scoring.detections import DetectionsByImage, result_rows, write_results
from accel_trainer.tasks.detection.scoring.matching import Mistakes
from accel_trainer.tasks.detection.scoring.metrics import coco_scores


@dataclass
class FinalResults:
    samples: Mapping[Split, list[Sample]]
    detections: Mapping[Split, DetectionsByImage]
    classes: list[str]
    threshold: float

    @cached_property
    def _mistakes(self) -> dict[Split, Mistakes]:
        return {
            split: Mistakes.of(self.samples[split], found, self.threshold) for split, found in self.detections.items()
        }

    def write(self, folder: Path) -> None:
        for split, found in self.detections.items():
            samples = self.samples[split]
            rows = (row for index in sorted(found) for row in result_rows(samples[index], found[index], self.classes))
            write_results(folder / f"{split}.json", rows)
            replace_file(folder / f"{split}_mistakes.json", self._mistakes[split].as_json(samples, self.classes))

    def pictures(self) -> Exhibits:
        split: Split = "test" if "test" in self.detections else "val"
        samples = self.samples[split]
        found = self.detections[split]
        mistakes = self._mistakes[split]
        drawn = {"predictions": pictures.beside_truth(samples, found, self.classes, self.threshold)}
        if curves := coco_scores(samples, found, self.classes).curves:
            drawn["precision_recall"] = pictures.precision_recall(curves, split)
        if mistakes.confusion:
            drawn["confusion"] = pictures.confusion(mistakes, self.classes, split)
        if mistakes.by_image:
            drawn["worst_images"] = pictures.worst_images(samples, mistakes, self.classes)
        return {f"pictures/{name}.png": content for name, content in drawn.items()}
