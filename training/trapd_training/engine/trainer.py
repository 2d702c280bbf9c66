"""The training loop that every network uses."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import cv2
import torch
from torch import Tensor, nn
from tqdm import tqdm

from trapd.errors import TrapdError
from trapd_training.engine.checkpoints import (
    MOVING_AVERAGE_KEY,
    NETWORK_KEY,
    OPTIMIZER_KEY,
    Checkpoint,
    CurvePoint,
    Stateful,
)
from trapd_training.engine.dataloader import (
    Batch,
    SampleDataset,
    create_train_loader,
    generate_validation_batches,
)
from trapd_training.engine.distributed import (
    count_cpu_cores,
    get_process_group,
    run_in_forked_group,
    select_device,
)
from trapd_training.engine.optimization import (
    MovingAverage,
    compute_lr_factor,
    create_optimizer,
    set_learning_rate,
)
from trapd_training.recipes import OptimizerName, ScheduleName
from trapd_training.sampling import Sampler

log = logging.getLogger(__name__)
NetworkT = TypeVar("NetworkT", bound=nn.Module)
CHECKPOINT_INTERVAL_S = 60
CURVE_POINT_COUNT = 40
MIN_STEPS_PER_CURVE_POINT = 4
# The fraction of a run after which its early layers are frozen.
FREEZE_FRACTION = 0.3
# The time constant of the weights' moving average, as a fraction of the run.
AVERAGING_FRACTION = 0.05
MAX_GRADIENT_NORM = 5.0
# Batch normalization needs this many samples in each process.
MIN_SHARD_SIZE = 16
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


@dataclass(frozen=True)
class TrainingSpec(Generic[NetworkT]):
    """Everything that is needed to train one network."""

    # The stem of the checkpoint's file name.
    name: str
    create_network: Callable[[], NetworkT]
    train_sampler: Sampler
    # Takes the network, then one batch for each array of a sample.
    compute_loss: Callable[..., Tensor]
    step_count: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 0.05
    # Applies to the submodule named `head`.
    head_lr_multiplier: float = 1
    seed: int = 0
    # Returns the layers to freeze at `FREEZE_FRACTION`. They converge first and cost the most.
    get_early_layers: Callable[[NetworkT], nn.Module] | None = None
    optimizer: OptimizerName = "adamw"
    schedule: ScheduleName = "cosine"
    # Used only for the loss curve.
    validation_sampler: Sampler | None = None
    # On a CPU, a small network trains fastest in one process per core, and a large one on threads.
    network_size: Literal["small", "large"] = "small"

    def dump_settings(self) -> dict[str, Any]:
        """Return the settings that a checkpoint stores, and that must be equal to resume from it."""
        settings: dict[str, Any] = {
            "name": self.name,
            "steps": self.step_count,
            "batch_size": self.batch_size,
            "learning_rate": self.learning_rate,
            "weight_decay": self.weight_decay,
            "head_boost": self.head_lr_multiplier,
            "seed": self.seed,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
            "size": self.network_size,
        }
        # A callable cannot be stored, so only its absence is.
        if self.get_early_layers is None:
            settings["early_layers"] = None
        if self.validation_sampler is None:
            settings["held_out"] = None
        return settings


def train_network(
    spec: TrainingSpec[NetworkT], run_directory: Path, time_limit_s: float = math.inf
) -> NetworkT:
    """Train a network, resuming from `run_directory` if possible, and return it with its averaged weights.

    The learning-rate schedule is compressed as needed to finish within `time_limit_s`.
    """
    # Workers are forked, and OpenCV's thread pool does not survive a fork.
    cv2.setNumThreads(0)
    checkpoint = Checkpoint(run_directory, spec.name)
    torch.manual_seed(spec.seed)
    network = build_network(spec.name, spec.create_network)

    def run_trainer() -> None:
        Trainer(spec, network, checkpoint, time_limit_s).run()

    progress = checkpoint.restore_state(spec.dump_settings(), {})
    fork_count = _count_forked_processes(spec)
    if progress.is_finished:
        log.warning(
            "%s: training already finished at step %d of %d. To retrain, remove %s.",
            spec.name,
            progress.step,
            spec.step_count,
            run_directory,
        )
    elif fork_count > 1:
        run_in_forked_group(run_trainer, fork_count)
    else:
        run_trainer()
    get_process_group().wait_at_barrier()
    checkpoint.load_final_weights(network)
    return network.cpu().eval()


def build_network(name: str, create_network: Callable[[], NetworkT]) -> NetworkT:
    """Call `create_network`, and report a failed download of pretrained weights as a TrapdError."""
    try:
        return create_network()
    except OSError as error:
        reason = str(error).partition(".")[0]
        raise TrapdError(
            f"Pretrained weights for network {name} could not be downloaded ({reason}). "
            "Check the connection, set HF_ENDPOINT to a mirror, or train from scratch with --no-pretrained."
        ) from None


class Trainer:
    """Runs the remaining steps of `spec` in one process of the current group."""

    def __init__(
        self, spec: TrainingSpec[Any], network: nn.Module, checkpoint: Checkpoint, time_limit_s: float
    ) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._time_limit_s = time_limit_s
        self._group = get_process_group()
        self._device = select_device()
        torch.backends.cudnn.benchmark = True
        self._network = network.to(self._device).to(memory_format=torch.channels_last).train()
        self._average = MovingAverage(network)
        self._optimizer = create_optimizer(
            network, spec.optimizer, spec.weight_decay, spec.head_lr_multiplier
        )
        self._autocast_dtype = _select_autocast_dtype(spec, self._device)
        self._scaler = torch.GradScaler(enabled=self._autocast_dtype == torch.float16)
        self._components: dict[str, Stateful] = {
            NETWORK_KEY: self._network,
            MOVING_AVERAGE_KEY: self._average.network,
            OPTIMIZER_KEY: self._optimizer,
        }
        self._progress = checkpoint.restore_state(spec.dump_settings(), self._components)
        self._validation_batches: list[Batch] = []
        if spec.validation_sampler and self._group.is_primary:
            dataset = SampleDataset(spec.validation_sampler, spec.seed)
            self._validation_batches = generate_validation_batches(dataset, spec.batch_size)
        # Since the last point of the curve.
        self._losses: list[Tensor] = []

    def run(self) -> None:
        spec = self._spec
        progress = self._progress
        dataset = SampleDataset(spec.train_sampler, spec.seed)
        remaining_steps = range(progress.step, spec.step_count)
        started_at_s = time.monotonic() - progress.elapsed_s
        saved_at_s = progress.elapsed_s
        # With `disable=None`, tqdm draws the bar only on a terminal.
        disable_bar = None if self._group.is_primary else True
        with tqdm(
            desc=spec.name,
            total=1,
            initial=progress.fraction_done,
            bar_format=_BAR_FORMAT,
            disable=disable_bar,
        ) as bar:
            for batch in create_train_loader(dataset, spec.batch_size, remaining_steps, self._group):
                self._run_step(batch)
                bar.update(self._advance_progress(time.monotonic() - started_at_s))
                is_save_due = progress.is_finished or progress.elapsed_s - saved_at_s >= CHECKPOINT_INTERVAL_S
                if is_save_due or self._is_curve_point_due():
                    point = self._add_curve_point()
                    bar.set_postfix_str(f"step {point.step}, loss {point.train_loss:.3f}", refresh=False)
                if is_save_due:
                    saved_at_s = progress.elapsed_s
                    if self._group.is_primary:
                        self._save_checkpoint()
                        if bar.disable:
                            self._log_progress()
                if progress.is_finished:
                    break

    def _run_step(self, batch: Batch) -> None:
        spec = self._spec
        progress = self._progress
        # The fraction of the run that one step takes. It is measured, since a time limit changes it.
        step_fraction = progress.fraction_done / progress.step if progress.step else 1 / spec.step_count
        progress.step += 1
        step_seed = spec.seed * spec.step_count + progress.step
        torch.manual_seed(step_seed * self._group.world_size + self._group.rank)
        if spec.get_early_layers and progress.fraction_done >= FREEZE_FRACTION:
            spec.get_early_layers(self._network).eval().requires_grad_(False)
        lr_factor = compute_lr_factor(
            spec.schedule, progress.step, progress.fraction_done + step_fraction / 2
        )
        set_learning_rate(self._optimizer, spec.learning_rate * lr_factor)
        loss = self._compute_loss(self._network, batch)
        self._apply_gradients(loss)
        self._average.update_weights(decay=1 - min(step_fraction / AVERAGING_FRACTION, 1))
        self._losses.append(loss.detach())

    def _compute_loss(self, network: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast(
            self._device.type, self._autocast_dtype, enabled=self._autocast_dtype is not None
        ):
            return self._spec.compute_loss(network, *(tensor.to(self._device) for tensor in batch))

    def _apply_gradients(self, loss: Tensor) -> None:
        self._optimizer.zero_grad()
        self._scaler.scale(loss).backward()
        parameters = list(self._network.parameters())
        self._group.average_tensors(
            [parameter.grad for parameter in parameters if parameter.grad is not None]
        )
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def _advance_progress(self, local_elapsed_s: float) -> float:
        """Update the elapsed time and the fraction done, and return the increase of that fraction."""
        progress = self._progress
        # All processes use the mean of their clocks, so that they stop at the same step.
        progress.elapsed_s = self._group.average_scalar(local_elapsed_s)
        previous_fraction = progress.fraction_done
        fraction = max(progress.step / self._spec.step_count, progress.elapsed_s / self._time_limit_s)
        progress.fraction_done = min(max(fraction, previous_fraction), 1)
        return progress.fraction_done - previous_fraction

    def _is_curve_point_due(self) -> bool:
        expected_count = int(self._progress.fraction_done * CURVE_POINT_COUNT)
        return len(self._progress.curve) < expected_count and len(self._losses) >= MIN_STEPS_PER_CURVE_POINT

    def _add_curve_point(self) -> CurvePoint:
        progress = self._progress
        train_loss = torch.stack(self._losses).mean().item()
        self._losses.clear()
        if not math.isfinite(train_loss):
            raise TrapdError(
                f"Training of network {self._spec.name} diverged: the loss is {train_loss} at step "
                f"{progress.step}. Start another run with "
                f"--set learning_rate={self._spec.learning_rate / 5:g}."
            )
        point = CurvePoint(
            step=progress.step,
            elapsed_s=round(progress.elapsed_s, 1),
            learning_rate=self._optimizer.param_groups[0]["lr"],
            train_loss=train_loss,
            validation_loss=self._compute_validation_loss(),
        )
        progress.curve.append(point)
        return point

    @torch.no_grad()
    def _compute_validation_loss(self) -> float | None:
        losses = [
            self._compute_loss(self._average.network, batch).item() for batch in self._validation_batches
        ]
        return sum(losses) / len(losses) if losses else None

    def _save_checkpoint(self) -> None:
        components = self._components
        if self._progress.is_finished:
            # The rest is needed only to resume, and is three times as large.
            components = {MOVING_AVERAGE_KEY: self._average.network}
        self._checkpoint.save_state(self._spec.dump_settings(), self._progress, components)
        self._checkpoint.write_curve(self._progress.curve)

    def _log_progress(self) -> None:
        progress = self._progress
        remaining_s = progress.elapsed_s * (1 / progress.fraction_done - 1)
        loss = progress.curve[-1].train_loss
        log.info(
            "%s: step %d, loss %.3f, %.0f min left", self._spec.name, progress.step, loss, remaining_s / 60
        )


def _count_forked_processes(spec: TrainingSpec[Any]) -> int:
    """Return how many processes to train `spec` in. A count below 2 means no fork."""
    if get_process_group().world_size > 1 or select_device().type != "cpu" or spec.network_size != "small":
        return 1
    return min(count_cpu_cores(), spec.batch_size // MIN_SHARD_SIZE)


def _select_autocast_dtype(spec: TrainingSpec[Any], device: torch.device) -> torch.dtype | None:
    """Return the dtype for mixed precision, or None for FP32."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if spec.network_size == "large" and torch.cpu.get_capabilities().get("avx512_bf16", False):
        return torch.bfloat16
    return None
