"""The single-shot detector (SSD) on VGG-16, with torchvision's head, matcher and loss."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models.detection.ssd import SSD
from torchvision.ops import box_iou

from trapd_models.anchors import AnchorGrid, decode_boxes, unpad_targets
from trapd_models.backbone import InputNormalization, create_vgg_blocks, initialize_kaiming

# SSD512's four coarser feature maps are omitted: their anchors are many times an insect's size.
STRIDES_PX = (8, 16, 32)


class _AnchorPredictions(NamedTuple):
    anchors: Tensor
    deltas: Tensor
    logits: Tensor


def _create_relu_stack(*convolutions: nn.Conv2d) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for convolution in convolutions:
        layers += [initialize_kaiming(convolution), nn.ReLU(inplace=True)]
    return layers


class _FeatureExtractor(nn.Module):
    """Returns the feature maps conv4_3, fc7 and conv8_2."""

    def __init__(self, pretrained: bool, width: int) -> None:
        super().__init__()
        blocks = create_vgg_blocks(pretrained, frozen_block_count=2)
        self.out_channels = [512, width, width // 2]
        self.to_stride_8 = nn.Sequential(InputNormalization(), *blocks[:4])
        self.gain = nn.Parameter(torch.full((512, 1, 1), 20.0))
        self.to_stride_16 = nn.Sequential(
            blocks[4],
            nn.MaxPool2d(3, 1, 1),
            *_create_relu_stack(nn.Conv2d(512, width, 3, padding=6, dilation=6), nn.Conv2d(width, width, 1)),
        )
        self.to_stride_32 = nn.Sequential(
            *_create_relu_stack(nn.Conv2d(width, width // 4, 1), nn.Conv2d(width // 4, width // 2, 3, 2, 1))
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        features_8 = self.to_stride_8(images)
        features_16 = self.to_stride_16(features_8)
        # L2 normalization. Scaling down first keeps the sum of squares within the FP16 range.
        scaled = features_8 / 64
        normalized = scaled / ((scaled * scaled).sum(1, keepdim=True) + 1e-4).sqrt()
        return [normalized * self.gain, features_16, self.to_stride_32(features_16)]


class SingleShotDetector(nn.Module):
    """Maps uint8 NHWC images to each anchor's box and its score for each label."""

    size_multiple_px = STRIDES_PX[-1]

    def __init__(
        self,
        label_count: int,
        pretrained: bool,
        sizes_px: Sequence[float],
        ratios: Sequence[float],
        width: int,
    ) -> None:
        """`sizes_px` are the anchor sizes of the finest feature map. Each coarser map doubles them."""
        super().__init__()
        sizes_by_stride: dict[int, Sequence[float]] = {
            stride_px: [size_px * stride_px / STRIDES_PX[0] for size_px in sizes_px]
            for stride_px in STRIDES_PX
        }
        anchor_grid = AnchorGrid(sizes_by_stride, ratios)
        self.ssd = SSD(_FeatureExtractor(pretrained, width), anchor_grid, (512, 512), label_count + 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        anchors, deltas, logits = self._predict_anchors(images)
        return decode_boxes(deltas, anchors, self.ssd.box_coder.weights), logits.softmax(-1)[..., 1:]

    def compute_loss(self, images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        anchors, deltas, logits = self._predict_anchors(images)
        # The batch is passed as one image. Hard negatives are mined in proportion to an image's
        # positives, so a bare plate on its own would contribute none.
        losses = self.ssd.compute_loss(
            [{"boxes": boxes.flatten(0, 1), "labels": labels.flatten()}],
            {"bbox_regression": deltas.flatten(0, 1)[None], "cls_logits": logits.flatten(0, 1)[None]},
            [anchors.repeat(len(images), 1)],
            [self._match_anchors(anchors, boxes, labels).flatten()],
        )
        loss: Tensor = losses["bbox_regression"] + losses["classification"]
        return loss

    def _predict_anchors(self, images: Tensor) -> _AnchorPredictions:
        feature_maps = self.ssd.backbone(images)
        outputs = self.ssd.head(feature_maps)
        return _AnchorPredictions(
            anchors=self.ssd.anchor_generator.generate_anchors(feature_maps),
            deltas=outputs["bbox_regression"].float(),
            logits=outputs["cls_logits"].float(),
        )

    def _match_anchors(self, anchors: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        """Return, per image and anchor, the index of its box in the flattened batch; negative for none."""
        batch_size, boxes_per_image = labels.shape
        matches = torch.full((batch_size, len(anchors)), -1, device=anchors.device)
        for image_index, target in enumerate(unpad_targets(boxes, labels)):
            if len(target["boxes"]):
                indices = self.ssd.proposal_matcher(box_iou(target["boxes"], anchors))
                matches[image_index] = torch.where(
                    indices < 0, indices, indices + image_index * boxes_per_image
                )
        return matches
