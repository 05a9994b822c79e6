"""`accel-trainer inspect detection`: the data report, and the first training examples as the model gets them."""

from collections import Counter
from collections.abc import Sequence

from accel_trainer import Inspection, text_table
from accel_trainer.tasks.detection import pictures, report
from accel_trainer.tasks.detection.data.batches import ImageBatch, TrainingImages
from accel_trainer.tasks.detection.readers.loading import LoadedData

PICTURE = "training_batch.png"


def inspection(data: LoadedData, training: TrainingImages, examples: int) -> Inspection:
    classes = data.images.classes
    splits = data.images.splits
    sections = {"Data report": report.describe_data(data, brief=False), "Sizes": report.box_sizes(training)}
    if examples:
        title = f"An augmented batch, {training.frame.width}x{training.frame.height}"
        sections[title] = _describe(training.preview(examples), training, classes)
    facts = {
        "images": {split: len(samples) for split, samples in splits.items()},
        "boxes": {split: sum(int((~each.crowd).sum()) for each in samples) for split, samples in splits.items()},
        "classes": classes,
        "source": data.source,
        "findings": {kind: len(places) for kind, places in data.findings.places.items()},
    }
    return Inspection(sections, facts, {PICTURE: lambda: pictures.training_batch(training, classes)})


def _describe(batch: ImageBatch, training: TrainingImages, classes: Sequence[str]) -> str:
    rows = []
    targets = batch.targets
    for row, index in enumerate(batch.indices.tolist()):
        counts = Counter(classes[label] for label in targets.labels[row, targets.real[row]].tolist())
        objects = ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "none"
        rows.append([training.samples[index].name, int(targets.ignored[row].sum()), objects])
    return text_table(["image", "ignored", "objects, with those of a mosaic's other images"], rows)
