"""The center-point detector: a truncated MobileNetV4 that predicts a score and a box for each cell."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou_loss

from trapd_models.backbone import convert_to_nchw, create_mobilenet

STRIDE_PX = 8
SIZE_MULTIPLE_PX = 32
TYPICAL_SIDE_PX = 24.0
HEAD_CHANNELS = 64
BOX_LOSS_WEIGHT = 0.35


def _create_separable_block(channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels, channels, kernel_size, stride, kernel_size // 2, groups=channels, bias=False),
        nn.Conv2d(channels, channels, 1, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
    )


def _create_upsampling_block(input_channels: int, output_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, 1, bias=False),
        nn.BatchNorm2d(output_channels),
        nn.Upsample(scale_factor=2),
    )


class CenterPointDetector(nn.Module):
    """Maps uint8 NHWC images to each cell's box and score, before non-maximum suppression."""

    size_multiple_px = SIZE_MULTIPLE_PX

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        backbone = create_mobilenet(pretrained)
        self.to_stride_8 = nn.Sequential(backbone.conv_stem, backbone.bn1, *backbone.blocks[:2])
        self.to_stride_16 = backbone.blocks[2][:4]
        # These cheap blocks extend the receptive field to a whole moth.
        self.to_stride_32 = nn.Sequential(
            _create_separable_block(96, 5, stride=2),
            _create_separable_block(96, 5),
            _create_separable_block(96, 5),
        )
        self.from_stride_32 = _create_upsampling_block(96, 96)
        self.from_stride_16 = _create_upsampling_block(96, HEAD_CHANNELS)
        # Channels: score logit, x offset, y offset, log width, log height.
        output = nn.Conv2d(HEAD_CHANNELS, 5, 1)
        nn.init.normal_(output.weight, std=0.01)
        output.bias = nn.Parameter(torch.tensor([math.log(0.02), 0, 0, 0, 0]))
        self.head = nn.Sequential(
            _create_separable_block(HEAD_CHANNELS), _create_separable_block(HEAD_CHANNELS), output
        )

    def predict_cells(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return boxes (batch, cells, 4) and score logits (batch, cells), in row-major order."""
        features_8 = self.to_stride_8(convert_to_nchw(images))
        features_16 = self.to_stride_16(features_8)
        features_16 = features_16 + self.from_stride_32(self.to_stride_32(features_16))
        outputs = self.head(features_8 + self.from_stride_16(features_16)).float()
        height, width = outputs.shape[2:]
        row_centers = torch.arange(height, device=outputs.device).to(outputs.dtype) + 0.5
        column_centers = torch.arange(width, device=outputs.device).to(outputs.dtype) + 0.5
        x = (outputs[:, 1] + column_centers) * STRIDE_PX
        y = (outputs[:, 2] + row_centers[:, None]) * STRIDE_PX
        half_width, half_height = (outputs[:, 3:].clamp(max=4).exp() * (TYPICAL_SIDE_PX / 2)).unbind(1)
        boxes = torch.stack([x - half_width, y - half_height, x + half_width, y + half_height], dim=-1)
        return boxes.flatten(1, 2), outputs[:, 0].flatten(1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        boxes, logits = self.predict_cells(images)
        return boxes, logits.sigmoid()

    def compute_loss(
        self, images: Tensor, heatmap: Tensor, target_boxes: Tensor, weights: Tensor, valid_mask: Tensor
    ) -> Tensor:
        """Return quality focal loss on the scores plus the box loss. The targets have one row per cell."""
        boxes, logits = self.predict_cells(images)
        is_positive = weights > 0
        # A patch's weight falls with its insect count; otherwise composites would outweigh real images.
        patch_weights = 0.35 / (weights.sum(1, keepdim=True) + 1).sqrt()
        # Likewise, a moth's many cells must not outweigh a midge's single cell.
        cell_weights = torch.where(is_positive, (8 * weights / heatmap.clamp(min=0.1)).clamp(max=1), 1)
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
        focal_losses = cross_entropy * (logits.sigmoid() - heatmap).square()
        score_loss = (focal_losses * valid_mask * cell_weights * patch_weights).sum()
        box_losses = _compute_box_losses(boxes[is_positive], target_boxes[is_positive])
        box_loss = (box_losses * (weights * patch_weights)[is_positive]).sum()
        loss: Tensor = (score_loss + BOX_LOSS_WEIGHT * box_loss) / len(images)
        return loss


def _compute_box_losses(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return each box's GIoU loss, plus its center's L1 error relative to the target's longer side."""
    predicted = box_convert(boxes, "xyxy", "cxcywh")
    target = box_convert(target_boxes, "xyxy", "cxcywh")
    center_errors = (predicted - target)[..., :2].abs().sum(-1) / target[..., 2:].amax(-1)
    losses: Tensor = generalized_box_iou_loss(boxes, target_boxes) + center_errors
    return losses
