"""Segmenters on ResNet-50: Atrous-ResNet with joint pyramid upsampling, and two baselines."""

from collections.abc import Iterable, Sequence
from typing import Literal

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from trapd_models.backbone import RESNET_50, InputNormalization

SegmenterName = Literal["atrous-resnet", "deeplabv3plus", "linknet"]
DILATIONS = (1, 2, 4, 8)
# The channel count of ResNet-50's stages 2 to 5.
STAGE_CHANNELS = (256, 512, 1024, 2048)
# The channel count of each skip connection, as in DeepLabV3+.
SKIP_CHANNELS = 48


def _create_conv_block(input_channels: int, output_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(
        input_channels, output_channels, kernel_size, padding=kernel_size // 2, bias=False
    )
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU())


def _create_separable_block(input_channels: int, output_channels: int, dilation: int) -> nn.Sequential:
    depthwise = nn.Conv2d(
        input_channels,
        input_channels,
        3,
        padding=dilation,
        dilation=dilation,
        groups=input_channels,
        bias=False,
    )
    pointwise = _create_conv_block(input_channels, output_channels, 1)
    return nn.Sequential(depthwise, nn.BatchNorm2d(input_channels), pointwise)


def _upsample_features(features: Tensor, factor: int) -> Tensor:
    if factor == 1:
        return features
    upsampled: Tensor = functional.interpolate(features, scale_factor=factor, mode="bilinear")
    return upsampled


def _project_and_upsample(
    blocks: Iterable[nn.Module], feature_maps: Sequence[Tensor], factors: Sequence[int]
) -> list[Tensor]:
    return [
        _upsample_features(block(features), factor)
        for block, features, factor in zip(blocks, feature_maps, factors, strict=True)
    ]


class AtrousResNet(nn.Module):
    def __init__(self, label_count: int, pretrained: bool, width: int) -> None:
        super().__init__()
        # Stage 5 is dilated, so it has stage 4's resolution.
        self.stages = timm.create_model(
            RESNET_50, pretrained=pretrained, features_only=True, out_indices=(1, 2, 3, 4), output_stride=16
        )
        self.to_one_width = nn.ModuleList(
            _create_conv_block(channels, width, 3) for channels in STAGE_CHANNELS[1:]
        )
        self.pyramid = nn.ModuleList(
            _create_separable_block(3 * width, width, dilation) for dilation in DILATIONS
        )
        self.joined = _create_conv_block(len(DILATIONS) * width, width, 1)
        self.skips = nn.ModuleList(
            _create_conv_block(channels, SKIP_CHANNELS, 1) for channels in STAGE_CHANNELS
        )
        self.decoder = nn.Sequential(
            _create_separable_block(width + len(STAGE_CHANNELS) * SKIP_CHANNELS, width, 1),
            _create_separable_block(width, width, 1),
            nn.Conv2d(width, label_count, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        feature_maps = self.stages(images)
        features_8 = torch.cat(_project_and_upsample(self.to_one_width, feature_maps[1:], (1, 2, 2)), 1)
        context = self.joined(torch.cat([branch(features_8) for branch in self.pyramid], 1))
        skip_features = _project_and_upsample(self.skips, feature_maps, (1, 2, 4, 4))
        features_4 = torch.cat([_upsample_features(context, 2), *skip_features], 1)
        return _upsample_features(self.decoder(features_4), 4)


class Segmenter(nn.Module):
    """Maps uint8 NHWC images to probabilities of shape (batch, labels, height, width)."""

    size_multiple_px = 32

    def __init__(self, name: SegmenterName, label_count: int, pretrained: bool, width: int) -> None:
        super().__init__()
        self.logits = nn.Sequential(
            InputNormalization(), _create_network(name, label_count, pretrained, width)
        )

    def forward(self, images: Tensor) -> Tensor:
        probabilities: Tensor = self.logits(images).softmax(1)
        return probabilities

    def compute_loss(self, images: Tensor, masks: Tensor) -> Tensor:
        """Return cross-entropy plus Dice loss, which weights rare labels.

        A pixel whose mask value is not a label index is ignored.
        """
        log_probabilities = self.logits(images).float().log_softmax(1)
        label_indices = torch.arange(log_probabilities.shape[1], device=masks.device)
        one_hot = masks[:, None] == label_indices[:, None, None]
        valid_mask = one_hot.any(1, keepdim=True)
        probabilities = log_probabilities.exp() * valid_mask
        intersections = (probabilities * one_hot).sum((0, 2, 3))
        dice = (2 * intersections + 1) / ((probabilities + one_hot).sum((0, 2, 3)) + 1)
        cross_entropy = -(log_probabilities * one_hot).sum() / one_hot.sum().clamp(min=1)
        loss: Tensor = cross_entropy + 1 - dice.mean()
        return loss


def _create_network(name: SegmenterName, label_count: int, pretrained: bool, width: int) -> nn.Module:
    if name == "atrous-resnet":
        return AtrousResNet(label_count, pretrained, width)
    # Imported here because it is slow to load, and only the two baselines use it.
    from segmentation_models_pytorch import create_model

    weights = "imagenet" if pretrained else None
    network: nn.Module = create_model(name, f"tu-{RESNET_50}", weights, classes=label_count)
    return network
