"""The files that record one network's training: its checkpoint and its loss curve."""

import csv
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import nn

from trapd.errors import TrapdError
from trapd.utils.filesystem import replace_atomically

# The keys of the state dicts in a checkpoint. A finished checkpoint has only the moving average.
NETWORK_KEY = "network"
MOVING_AVERAGE_KEY = "average"
OPTIMIZER_KEY = "optimizer"
# In the order of `CurvePoint`'s fields.
CURVE_COLUMNS = ("step", "seconds", "learning_rate", "loss", "held_out_loss")

Stateful = nn.Module | torch.optim.Optimizer


class CurvePoint(NamedTuple):
    step: int
    elapsed_s: float
    learning_rate: float
    # The mean since the previous point.
    train_loss: float
    validation_loss: float | None


@dataclass
class TrainingProgress:
    step: int = 0
    elapsed_s: float = 0
    # Of the step count or of the time limit, whichever is greater.
    fraction_done: float = 0
    curve: list[CurvePoint] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.fraction_done >= 1


class Checkpoint:
    def __init__(self, run_directory: Path, name: str) -> None:
        self.path = run_directory / f"{name}.pt"

    def restore_state(
        self, settings: Mapping[str, Any], components: Mapping[str, Stateful]
    ) -> TrainingProgress:
        """Load each component's state dict and return the progress, which is zero without a checkpoint."""
        if not self.path.exists():
            return TrainingProgress()
        content = self._read_file()
        saved_settings = content["settings"]
        if saved_settings != settings:
            keys = sorted(key for key, _ in saved_settings.items() ^ settings.items())
            raise TrapdError(
                f"{self.path} was trained with different settings: {', '.join(dict.fromkeys(keys))}. "
                "Remove it, or choose another directory."
            )
        for key, component in components.items():
            component.load_state_dict(content[key])
        return _decode_progress(content["progress"])

    def save_state(
        self, settings: Mapping[str, Any], progress: TrainingProgress, components: Mapping[str, Stateful]
    ) -> None:
        """Replace the checkpoint atomically."""
        content = {"settings": dict(settings), "progress": _encode_progress(progress)}
        content |= {key: component.state_dict() for key, component in components.items()}
        with replace_atomically(self.path) as temp_path:
            torch.save(content, temp_path)

    def write_curve(self, curve: Sequence[CurvePoint]) -> None:
        """Write the loss curve beside the checkpoint, as CSV and as a plot."""
        with self.path.with_suffix(".csv").open("w", newline="") as file:
            csv.writer(file).writerows([CURVE_COLUMNS, *curve])
        _plot_curve(curve, self.path.stem).savefig(self.path.with_suffix(".png"))

    def read_final_progress(self) -> TrainingProgress:
        return _decode_progress(self._read_finished_file()["progress"])

    def load_final_weights(self, network: nn.Module) -> None:
        network.load_state_dict(self._read_finished_file()[MOVING_AVERAGE_KEY])

    def _read_finished_file(self) -> dict[str, Any]:
        if self.path.exists():
            content = self._read_file()
            if _decode_progress(content["progress"]).is_finished:
                return content
        raise TrapdError(
            f"Training in {self.path.parent} has not finished: {self.path.name} is missing or incomplete. "
            "Repeat its fit command to resume."
        )

    def _read_file(self) -> dict[str, Any]:
        try:
            content: dict[str, Any] = torch.load(self.path, map_location="cpu", mmap=True)
        except (RuntimeError, pickle.UnpicklingError):
            raise TrapdError(f"{self.path} is corrupt. Copy it again, or remove it to retrain.") from None
        return content


def _encode_progress(progress: TrainingProgress) -> dict[str, Any]:
    return {
        "step": progress.step,
        "seconds": progress.elapsed_s,
        "share_done": progress.fraction_done,
        "points": [tuple(point) for point in progress.curve],
    }


def _decode_progress(stored: Mapping[str, Any]) -> TrainingProgress:
    return TrainingProgress(
        step=stored["step"],
        elapsed_s=stored["seconds"],
        fraction_done=stored["share_done"],
        curve=[CurvePoint(*row) for row in stored["points"]],
    )


def _plot_curve(curve: Sequence[CurvePoint], title: str) -> Figure:
    figure = Figure(figsize=(7, 4), layout="tight")
    axes = figure.subplots()
    axes.plot([point.step for point in curve], [point.train_loss for point in curve], label="training")
    validated = [(point.step, point.validation_loss) for point in curve if point.validation_loss is not None]
    if validated:
        steps, losses = zip(*validated, strict=True)
        axes.plot(steps, losses, label="validation")
    axes.set(title=title, xlabel="step", ylabel="loss", ylim=(0, None))
    axes.legend()
    return figure
