"""Optimizers, learning-rate schedules and the moving average of weights."""

import math
from copy import deepcopy

import torch
from timm.optim import param_groups_weight_decay  # type: ignore[attr-defined]
from timm.utils.model_ema import ModelEmaV3
from torch import nn

from trapd_training.recipes import OptimizerName, ScheduleName

WARMUP_FRACTION = 0.03
HALVING_INTERVAL_STEPS = 500
SGD_MOMENTUM = 0.9
# Holds a parameter group's learning-rate multiplier. Checkpoints store it with the optimizer's state.
_LR_MULTIPLIER_KEY = "boost"


def create_optimizer(
    network: nn.Module, name: OptimizerName, weight_decay: float, head_lr_multiplier: float
) -> torch.optim.Optimizer:
    """Create an optimizer for the trainable parameters. Call `set_learning_rate` before each step."""
    # timm puts the parameters that match `fallback_list` in separate groups.
    head_patterns = ["head.*"] if head_lr_multiplier != 1 else []
    groups = param_groups_weight_decay(network, weight_decay, fallback_list=head_patterns)
    for group in groups:
        is_head = group.pop("use_fallback", False)
        group[_LR_MULTIPLIER_KEY] = head_lr_multiplier if is_head else 1
    # A checkpoint matches groups by index, in the order of their first parameters.
    parameter_indices = {parameter: index for index, parameter in enumerate(network.parameters())}
    groups.sort(key=lambda group: parameter_indices[group["params"][0]])
    if name == "sgd":
        return torch.optim.SGD(groups, momentum=SGD_MOMENTUM, foreach=True)
    return torch.optim.AdamW(groups, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group[_LR_MULTIPLIER_KEY]


def compute_lr_factor(schedule: ScheduleName, step: int, fraction_done: float) -> float:
    """Return the fraction of the peak learning rate to use at `step`, which counts from 1."""
    if schedule == "cosine":
        warmup = min(fraction_done / WARMUP_FRACTION, 1)
        return warmup * (1 + math.cos(math.pi * min(fraction_done, 1))) / 2
    if schedule == "halving":
        return 0.5 ** ((step - 1) // HALVING_INTERVAL_STEPS)
    return 1


class MovingAverage:
    """An exponential moving average of a network's weights, held in the copy `network`.

    Frozen parameters are shared with the original. Copying and averaging a large frozen backbone would
    double its memory and cost far more than training its head.
    """

    def __init__(self, network: nn.Module) -> None:
        frozen = {
            id(parameter): parameter for parameter in network.parameters() if not parameter.requires_grad
        }
        self.network = deepcopy(network, memo=frozen).eval()
        self._source = _view_trainable_state(network)
        self._ema = ModelEmaV3(self._source)
        self._ema.module = _view_trainable_state(self.network)

    def update_weights(self, decay: float) -> None:
        self._ema.decay = decay
        self._ema.update(self._source)


def _view_trainable_state(network: nn.Module) -> nn.Module:
    """Return a module whose buffers alias the trainable parameters and float buffers of `network`."""
    view = nn.Module()
    for index, tensor in enumerate(network.state_dict(keep_vars=True).values()):
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        if tensor.is_floating_point() and not is_frozen:
            view.register_buffer(str(index), tensor.detach())
    return view
