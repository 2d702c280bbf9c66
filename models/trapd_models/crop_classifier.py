"""The classifier stages: embedding networks, each with a linear head that the daemon applies in NumPy."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from trapd_models.backbone import convert_to_nchw, create_mobilenet

DINO_V2_SMALL = "vit_small_patch14_dinov2.lvd142m"
TOKEN_COUNT = 27
FROZEN_BLOCK_COUNT = 5
LAST_FEATURE_COUNT = 960
# The last stage retains little except what separates the trained labels. The embedding also has each
# earlier stage's features, so that a station can adapt to other lighting or to a new label.
EARLIER_FEATURE_COUNT = 32 + 32 + 64 + 96 + 128


def _divide_by_mean(crops: Tensor) -> Tensor:
    images = convert_to_nchw(crops)
    normalized: Tensor = images * (4 / (images.mean((2, 3), keepdim=True) + 16)) - 3
    return normalized


class SmallCropClassifier(nn.Module):
    """MobileNetV4. Maps uint8 NHWC crops, each centered on an insect, to embeddings."""

    embedding_size = LAST_FEATURE_COUNT + EARLIER_FEATURE_COUNT

    def __init__(self, label_count: int, pretrained: bool) -> None:
        super().__init__()
        backbone = create_mobilenet(pretrained)
        self.trunk = nn.Sequential(backbone.conv_stem, backbone.bn1, *backbone.blocks)
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(LAST_FEATURE_COUNT, label_count)

    def get_early_layers(self) -> nn.Module:
        return self.trunk[:3]

    def forward(self, crops: Tensor) -> Tensor:
        feature_maps = self.trunk[0](_divide_by_mean(crops))
        pooled_features = []
        for stage in self.trunk[1:]:
            feature_maps = stage(feature_maps)
            pooled_features.append(feature_maps.mean((2, 3)))
        return torch.cat([pooled_features[-1], *pooled_features[:-1]], dim=1)

    def compute_logits(self, crops: Tensor) -> Tensor:
        features = self.trunk(_divide_by_mean(crops)).mean((2, 3))
        logits: Tensor = self.head(self.dropout(features)).float()
        return logits

    def compute_loss(self, crops: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.compute_logits(crops), targets)


class LargeCropClassifier(nn.Module):
    """DINOv2-small. Maps square crops to the class token concatenated with a weighted mean of patch tokens.

    Most of a crop is bare plate, so only the patches with the most contrast near its center become tokens.
    """

    center_weights: Tensor

    def __init__(self, label_count: int, pretrained: bool, size_px: int) -> None:
        super().__init__()
        backbone: Any = timm.create_model(
            DINO_V2_SMALL, pretrained=pretrained, num_classes=0, img_size=size_px
        )
        self.backbone = backbone
        offsets = torch.linspace(-1, 1, backbone.patch_embed.grid_size[0])
        weights = torch.exp(-(offsets.square() + offsets[:, None].square()) / (2 * 0.5**2)).flatten()
        self.register_buffer("center_weights", weights, persistent=False)
        self.embedding_size = 2 * backbone.embed_dim
        self.head = nn.Linear(self.embedding_size, label_count)
        # A random head's first gradients would degrade the pretrained features.
        nn.init.zeros_(self.head.weight)

    def freeze_early_blocks(self) -> None:
        backbone: Any = self.backbone
        backbone.requires_grad_(False)
        backbone.blocks[FROZEN_BLOCK_COUNT:].requires_grad_(True)
        backbone.norm.requires_grad_(True)

    def forward(self, crops: Tensor) -> Tensor:
        # Scaling by the crop's own contrast compensates for fog, and for the reduced range on a dark plate.
        centered = convert_to_nchw(crops).flip(1) / 128 - 1
        backbone: Any = self.backbone
        energy = functional.avg_pool2d(
            centered.square().mean(1, keepdim=True), backbone.patch_embed.patch_size
        )
        contrast = energy.mean((1, 2, 3), keepdim=True).sqrt()
        saliency, indices = ((energy.flatten(1).sqrt() + 0.03) * self.center_weights).topk(TOKEN_COUNT)
        patches = backbone.patch_embed(centered / (contrast + 0.08)) + backbone.pos_embed[:, 1:]
        patches = patches.gather(1, indices[..., None].expand(-1, -1, backbone.embed_dim))
        class_token = (backbone.cls_token + backbone.pos_embed[:, :1]).expand(patches.shape[0], -1, -1)
        tokens = backbone.norm(backbone.blocks(torch.cat([class_token, patches], dim=1)))
        weights = saliency.square()[..., None]
        return torch.cat([tokens[:, 0], (tokens[:, 1:] * weights).sum(1) / weights.sum(1)], dim=1)

    def compute_loss(self, crops: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(self(crops)).float(), targets)
