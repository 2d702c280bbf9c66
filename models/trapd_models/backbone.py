"""Input conversion and the ImageNet backbones that the networks share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import load_state_dict_from_hf
from torch import Tensor, nn

MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k"
RESNET_50 = "resnet50.a1_in1k"
VGG_16 = "vgg16.tv_in1k"


class _VggBlock(NamedTuple):
    channel_count: int
    convolution_count: int


_VGG_BLOCKS = (_VggBlock(64, 2), _VggBlock(128, 2), _VggBlock(256, 3), _VggBlock(512, 3), _VggBlock(512, 3))


def create_mobilenet(pretrained: bool) -> Any:
    """Return MobileNetV4 with its stem in BGR channel order, so that no frame needs converting."""
    backbone: Any = timm.create_model(MOBILENET, pretrained=pretrained)
    backbone.conv_stem.weight.data = backbone.conv_stem.weight.data.flip(1)
    return backbone


def convert_to_nchw(images: Tensor) -> Tensor:
    """Convert (batch, height, width, 3) images to (batch, 3, height, width) floats."""
    # TensorRT 10 supports no operation on uint8 but a cast, so the cast comes first.
    return images.float().permute(0, 3, 1, 2)


class InputNormalization(nn.Module):
    """Converts uint8 NHWC BGR images to the standardized NCHW RGB input of an ImageNet backbone."""

    mean: Tensor
    # The standard deviation.
    spread: Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_DEFAULT_MEAN, std: Sequence[float] = IMAGENET_DEFAULT_STD
    ) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("spread", 255 * torch.tensor(std))

    def forward(self, images: Tensor) -> Tensor:
        return convert_to_nchw((images.float().flip(3) - self.mean) / self.spread)


def load_vgg_weights() -> dict[str, Tensor]:
    weights: dict[str, Tensor] = load_state_dict_from_hf(f"timm/{VGG_16}")
    return weights


def create_vgg_blocks(pretrained: bool, frozen_block_count: int = 0) -> list[nn.Sequential]:
    """Return VGG-16's five blocks. All but the first begin with a max pool.

    `frozen_block_count` applies only to pretrained weights.
    """
    weights = load_vgg_weights() if pretrained else {}
    blocks = []
    input_channels = 3
    # The position in timm's `features`, which counts convolutions, ReLUs and pools.
    layer_index = 0
    for block_index, (output_channels, convolution_count) in enumerate(_VGG_BLOCKS):
        block = nn.Sequential()
        if block_index > 0:
            block.append(nn.MaxPool2d(2))
            layer_index += 1
        for _ in range(convolution_count):
            convolution = initialize_kaiming(nn.Conv2d(input_channels, output_channels, 3, padding=1))
            if pretrained:
                convolution.load_state_dict(
                    {name: weights[f"features.{layer_index}.{name}"] for name in ("weight", "bias")}
                )
            block.extend([convolution, nn.ReLU(inplace=True)])
            input_channels = output_channels
            layer_index += 2
        if pretrained and block_index < frozen_block_count:
            block.requires_grad_(False)
        blocks.append(block)
    return blocks


def initialize_kaiming(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Apply Kaiming initialization for ReLU and a zero bias to `layer`, and return it.

    With torch's default, activations vanish in a deep stack that has no batch normalization.
    """
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    layer.bias = nn.Parameter(torch.zeros(len(layer.weight)))
    return layer
