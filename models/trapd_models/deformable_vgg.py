"""DVGG-16: ten convolutions, the last four deformable, and global average pooling instead of dense layers."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import DeformConv2d

from trapd_models.backbone import InputNormalization, create_vgg_blocks, initialize_kaiming

# The first block is the slowest to train, and its ImageNet weights suit any image.
FROZEN_BLOCK_COUNT = 1
DENSE_WIDTH = 4096
CONVOLUTION_COUNT = 10
FIRST_DEFORMABLE_INDEX = 6
# VGG's activations reach the hundreds. Unscaled, one training step would move the taps far away.
OFFSET_DIVISOR = 16


class DeformableConvolution(nn.Module):
    """A 3×3 convolution whose nine tap offsets a second convolution predicts. The offsets start at zero."""

    def __init__(self, initial: nn.Conv2d) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(initial.in_channels, 18, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)
        self.convolution = DeformConv2d(initial.in_channels, initial.out_channels, 3, padding=1)
        self.convolution.load_state_dict(initial.state_dict())

    def forward(self, features: Tensor) -> Tensor:
        offsets = self.offsets(features) / OFFSET_DIVISOR
        # TensorRT needs a plugin for `DeformConv2d`, and torchvision's kernel is slow on a CPU.
        if not features.is_cuda or torch.compiler.is_exporting():
            return self._convolve_with_grid_sample(features, offsets)
        output: Tensor = self.convolution(features, offsets)
        return output

    def _convolve_with_grid_sample(self, features: Tensor, offsets: Tensor) -> Tensor:
        """Compute `DeformConv2d` by sampling each tap bilinearly and summing with a 1×1 convolution."""
        height, width = features.shape[2:]
        taps = torch.arange(9, device=features.device)
        rows = torch.arange(height, device=features.device)
        columns = torch.arange(width, device=features.device)
        y = offsets[:, 0::2].float() + ((taps // 3 - 1)[:, None, None] + rows[:, None])
        x = offsets[:, 1::2].float() + ((taps % 3 - 1)[:, None, None] + columns)
        grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1).flatten(1, 2)
        samples = functional.grid_sample(features.float(), grid, align_corners=False)
        weight = self.convolution.weight.flatten(1)[..., None, None]
        samples = samples.reshape(-1, weight.shape[1], height, width)
        return functional.conv2d(samples, weight, self.convolution.bias)


def create_dvgg_16(pretrained: bool, deformable: bool = True) -> nn.Sequential:
    """Return VGG-16's first ten convolutions, with their original channels and a max pool after each pair."""
    blocks = create_vgg_blocks(pretrained, FROZEN_BLOCK_COUNT)
    convolutions = [layer for block in blocks for layer in block if isinstance(layer, nn.Conv2d)]
    layers: list[nn.Module] = [InputNormalization()]
    for index, convolution in enumerate(convolutions[:CONVOLUTION_COUNT]):
        if deformable and index >= FIRST_DEFORMABLE_INDEX:
            layers.append(DeformableConvolution(convolution))
        else:
            layers.append(convolution)
        layers.append(nn.ReLU(inplace=True))
        if index % 2 == 1:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def create_vgg_16(pretrained: bool, size_px: int) -> nn.Sequential:
    """Return VGG-16 without its last layer. As in DVGG-16, only the convolutions are pretrained."""
    dense_layers = [
        initialize_kaiming(nn.Linear(512 * (size_px // 32) ** 2, DENSE_WIDTH)),
        nn.ReLU(),
        nn.Dropout(0.5),
        initialize_kaiming(nn.Linear(DENSE_WIDTH, DENSE_WIDTH)),
        nn.ReLU(),
    ]
    blocks = create_vgg_blocks(pretrained, FROZEN_BLOCK_COUNT)
    return nn.Sequential(InputNormalization(), *blocks, nn.MaxPool2d(2), nn.Flatten(), *dense_layers)
