"""Visualizes the feature maps of a classifier's convolutions."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from trapd.utils.arrays import ImageArray
from trapd.vision.transforms import resize_image
from trapd_models.deformable_vgg import DeformableConvolution
from trapd_training.report import Gallery
from trapd_training.visualization import select_evenly

MAX_LAYER_COUNT = 10
CHANNELS_PER_LAYER = 8
MAP_SIDE_PX = 128


class _Activation(NamedTuple):
    layer: nn.Module
    # (channel, row, column), after a ReLU.
    feature_maps: Tensor


def render_feature_maps(network: nn.Module, image: ImageArray, size_px: int) -> list[Gallery]:
    """Return a gallery of `image`, then one of the highest-variance channels of each selected layer."""
    activations = _capture_activations(network, resize_image(image, (size_px, size_px)))
    galleries = [Gallery("Input image", [(resize_image(image, (2 * MAP_SIDE_PX, 2 * MAP_SIDE_PX)), "")])]
    for position, (layer, feature_maps) in select_evenly(list(enumerate(activations, 1)), MAX_LAYER_COUNT):
        deviations = feature_maps.flatten(1).std(1, correction=0)
        channels = deviations.argsort(descending=True)[:CHANNELS_PER_LAYER].tolist()
        heatmaps = [(_render_heatmap(feature_maps[channel]), f"channel {channel}") for channel in channels]
        suffix = ", deformable" if isinstance(layer, DeformableConvolution) else ""
        _, height, width = feature_maps.shape
        galleries.append(Gallery(f"Convolution {position}{suffix}: {height} × {width}", heatmaps))
    return galleries


@torch.no_grad()
def _capture_activations(network: nn.Module, image: ImageArray) -> list[_Activation]:
    """Return each convolution's output in execution order, except those that predict deformable offsets."""
    activations = []

    def record_output(layer: nn.Module, _inputs: object, output: Tensor) -> None:
        activations.append(_Activation(layer, output[0].relu()))

    offset_layers = {layer.offsets for layer in network.modules() if isinstance(layer, DeformableConvolution)}
    hooks = [
        layer.register_forward_hook(record_output)
        for layer in network.modules()
        if isinstance(layer, nn.Conv2d | DeformableConvolution) and layer not in offset_layers
    ]
    network(torch.from_numpy(image)[None])
    for hook in hooks:
        hook.remove()
    return activations


def _render_heatmap(feature_map: Tensor) -> ImageArray:
    gray = (255 * feature_map / feature_map.max().clamp(min=1e-9)).numpy().astype(np.uint8)
    enlarged = cv2.resize(gray, (MAP_SIDE_PX, MAP_SIDE_PX), interpolation=cv2.INTER_NEAREST)
    return cv2.applyColorMap(enlarged, cv2.COLORMAP_VIRIDIS)
