"""Anchor generation and box decoding that export to ONNX for any image size."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# As in torchvision's box coder, a box is at most 1000/16 times the size of its anchor.
_MAX_LOG_SCALE = math.log(1000 / 16)


class AnchorGrid(nn.Module):
    """Replaces torchvision's anchor generators, whose anchors depend on the image size."""

    def __init__(self, sizes_px: dict[int, Sequence[float]], ratios: Sequence[float]) -> None:
        """`sizes_px` maps each feature map's stride to its anchor sizes. A ratio is height / width."""
        super().__init__()
        self._strides_px = list(sizes_px)
        self.aspect_ratios = [ratios] * len(sizes_px)
        for stride_px, sizes in sizes_px.items():
            sizes_wh = [[size / ratio**0.5, size * ratio**0.5] for size in sizes for ratio in ratios]
            half_sizes = torch.tensor(sizes_wh) / 2
            base_anchors = torch.cat([-half_sizes, half_sizes], 1)
            self.register_buffer(f"around_{stride_px}", base_anchors, persistent=False)

    def num_anchors_per_location(self) -> list[int]:
        return [len(base_anchors) for base_anchors in self.buffers()]

    def generate_anchors(self, feature_maps: Sequence[Tensor]) -> Tensor:
        """Return the anchors of all feature maps as (anchors, 4), each map's in row-major order."""
        anchors = []
        levels = zip(self._strides_px, self.buffers(), feature_maps, strict=True)
        for stride_px, base_anchors, feature_map in levels:
            height, width = feature_map.shape[2:]
            row_centers = (torch.arange(height, device=feature_map.device).float() + 0.5) * stride_px
            column_centers = (torch.arange(width, device=feature_map.device).float() + 0.5) * stride_px
            # Adding zeros broadcasts each axis to (height, width).
            x = column_centers + 0 * row_centers[:, None]
            y = row_centers[:, None] + 0 * column_centers
            centers = torch.stack([x, y, x, y], -1).reshape(-1, 1, 4)
            anchors.append((centers + base_anchors).reshape(-1, 4))
        return torch.cat(anchors)

    def forward(self, _images: Any, feature_maps: Sequence[Tensor]) -> list[Tensor]:
        return [self.generate_anchors(feature_maps)] * len(feature_maps[0])


def decode_boxes(deltas: Tensor, anchors: Tensor, weights: Sequence[float]) -> Tensor:
    """Invert torchvision's `BoxCoder.encode`. Its own `decode` would fix the box count in the export."""
    anchor_sizes = anchors[..., 2:] - anchors[..., :2]
    centers = anchors[..., :2] + anchor_sizes * (0.5 + deltas[..., :2] / weights[0])
    half_sizes = anchor_sizes * (deltas[..., 2:] / weights[2]).clamp(max=_MAX_LOG_SCALE).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def unpad_targets(boxes: Tensor, labels: Tensor) -> list[dict[str, Tensor]]:
    """Convert a batch that is padded with label 0 to the targets of torchvision's detectors."""
    box_counts = (labels > 0).sum(1).tolist()
    return [
        {"boxes": boxes[index, :box_count], "labels": labels[index, :box_count]}
        for index, box_count in enumerate(box_counts)
    ]
