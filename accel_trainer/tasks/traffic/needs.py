"""What a forecast needs of a file."""

from accel_trainer.tasks.traffic.config import SeriesConfig
from accel_trainer.tasks.traffic.design import Design
from accel_trainer.tasks.traffic.series import DAY_MS, show_interval


def steps_of_history(data: SeriesConfig, design: Design, interval: int) -> int:
    """All that the model can use."""
    return data.input_length + max(design.days_before, default=0) * DAY_MS // interval


def describe_needs(data: SeriesConfig, design: Design, interval: int) -> str:
    text = f"the last {data.input_length} steps, one every {show_interval(interval)}"
    if design.days_before:
        furthest = max(design.days_before)
        days = "day" if furthest == 1 else f"{furthest} days"
        steps = steps_of_history(data, design, interval)
        text += f", and for the best forecast the {days} before those: {steps:,} steps in all"
    text += "."
    if design.past:
        text += f" Beside the readings: {', '.join(column.name for column in design.past)}."
    if design.future:
        names = ", ".join(column.name for column in design.future)
        text += f" Also {names}, which must go on for {data.horizon} steps after the last reading, in rows without any."
    return text
