"""Faster R-CNN on VGG-16, with torchvision's region proposal network (RPN), box head and losses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import nms, roi_align

from trapd_models.anchors import AnchorGrid, decode_boxes, unpad_targets
from trapd_models.backbone import InputNormalization, create_vgg_blocks, initialize_kaiming, load_vgg_weights

STRIDE_PX = 16
ROI_SIZE = 7
VGG_DENSE_WIDTH = 4096
# Most of a plate is bare. The box head would spend its time on those proposals and reject them all.
MIN_OBJECTNESS = 0.05
# The paper's density. On a small patch, 2,000 proposals would be every anchor, most of them background.
TRAINING_PROPOSALS_PER_PX = 2000 / 896**2


class _RoiPooler(nn.Module):
    def forward(
        self, feature_maps: dict[str, Tensor], boxes: list[Tensor], _image_sizes: object = None
    ) -> Tensor:
        pooled: Tensor = roi_align(
            feature_maps["0"], boxes, ROI_SIZE, 1 / STRIDE_PX, sampling_ratio=2, aligned=True
        )
        return pooled


def _create_box_head(pretrained: bool, width: int, dropout: float) -> nn.Sequential:
    first = initialize_kaiming(nn.Linear(512 * ROI_SIZE**2, width))
    second = initialize_kaiming(nn.Linear(width, width))
    if pretrained and width == VGG_DENSE_WIDTH:
        weights = load_vgg_weights()
        for layer, name in ((first, "pre_logits.fc1"), (second, "pre_logits.fc2")):
            layer.load_state_dict(
                {"weight": weights[f"{name}.weight"].flatten(1), "bias": weights[f"{name}.bias"]}
            )
    return nn.Sequential(
        nn.Flatten(), first, nn.ReLU(), nn.Dropout(dropout), second, nn.ReLU(), nn.Dropout(dropout)
    )


class TwoStageDetector(nn.Module):
    """Maps one uint8 NHWC image to each proposal's box and its score for each label."""

    size_multiple_px = STRIDE_PX

    def __init__(
        self,
        label_count: int,
        pretrained: bool,
        sizes_px: Sequence[float],
        ratios: Sequence[float],
        width: int,
        max_proposals: int,
        boxes_per_patch: int,
        dropout: float,
    ) -> None:
        super().__init__()
        backbone = nn.Sequential(InputNormalization(), *create_vgg_blocks(pretrained, frozen_block_count=2))
        backbone.out_channels = 512  # type: ignore[assignment]
        self._max_proposals = max_proposals
        self.rcnn = FasterRCNN(
            backbone,
            rpn_head=RPNHead(512, len(sizes_px) * len(ratios)),
            box_head=_create_box_head(pretrained, width, dropout),
            box_predictor=FastRCNNPredictor(width, label_count + 1),
            box_batch_size_per_image=boxes_per_patch,
        )
        # The constructor accepts only torchvision's own classes for these two.
        self.rcnn.rpn.anchor_generator = AnchorGrid({STRIDE_PX: sizes_px}, ratios)
        self.rcnn.roi_heads.box_roi_pool = _RoiPooler()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        roi_heads = self.rcnn.roi_heads
        features = self.rcnn.backbone(images)
        proposals = self._generate_proposals(features)
        roi_features = roi_heads.box_head(roi_heads.box_roi_pool({"0": features}, [proposals]))
        logits, label_deltas = roi_heads.box_predictor(roi_features)
        scores = logits.softmax(-1)[:, 1:]
        # Each label regresses its own box. Their mean is weighted by the labels' probabilities.
        deltas = (label_deltas.unflatten(1, (-1, 4))[:, 1:] * logits[:, 1:].softmax(-1)[..., None]).sum(1)
        return decode_boxes(deltas, proposals, roi_heads.box_coder.weights)[None], scores[None]

    def _generate_proposals(self, features: Tensor) -> Tensor:
        rpn = self.rcnn.rpn
        (logits,), (deltas,) = rpn.head([features])
        objectness = logits.permute(0, 2, 3, 1).flatten().sigmoid()
        anchors = rpn.anchor_generator.generate_anchors([features])
        boxes = decode_boxes(deltas.permute(0, 2, 3, 1).reshape(-1, 4), anchors, rpn.box_coder.weights)
        # The top-scoring anchor always passes, because runtimes handle empty tensors differently.
        candidates = (objectness >= objectness.max().clamp(max=MIN_OBJECTNESS)).nonzero()[:, 0]
        selected = candidates[nms(boxes[candidates], objectness[candidates], rpn.nms_thresh)]
        within_limit = (torch.ones_like(selected).cumsum(0) <= self._max_proposals).nonzero()[:, 0]
        proposals: Tensor = boxes[selected[within_limit]]
        return proposals

    def compute_loss(self, images: Tensor, boxes: Tensor, labels: Tensor) -> Tensor:
        rpn = self.rcnn.rpn
        roi_heads = self.rcnn.roi_heads
        # These modules return losses only in training mode, and validation needs losses too.
        rpn.training = True
        roi_heads.training = True
        targets = unpad_targets(boxes, labels)
        feature_maps = {"0": self.rcnn.backbone(images)}
        image_sizes = [tuple(images.shape[1:3])] * len(images)
        proposals, rpn_losses = rpn(ImageList(images, image_sizes), feature_maps, targets)
        proposal_count = round(TRAINING_PROPOSALS_PER_PX * math.prod(image_sizes[0]))
        # Each image's proposals are sorted by descending objectness.
        top_proposals = [image_proposals[:proposal_count] for image_proposals in proposals]
        _, roi_losses = roi_heads(feature_maps, top_proposals, image_sizes, targets)
        return torch.stack([loss.float() for loss in (rpn_losses | roi_losses).values()]).sum()
