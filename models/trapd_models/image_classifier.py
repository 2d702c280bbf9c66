"""Image classifiers: any backbone, with a linear head that the daemon applies in NumPy."""

from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from trapd_models.backbone import InputNormalization, initialize_kaiming
from trapd_models.deformable_vgg import create_dvgg_16, create_vgg_16

CUSTOM_BACKBONES = ("dvgg-16", "dvgg-16-plain", "vgg-16", "seven-layer")
TORCHVISION_PREFIX = "torchvision:"


def is_known_backbone(name: str) -> bool:
    if name.startswith(TORCHVISION_PREFIX):
        return name.removeprefix(TORCHVISION_PREFIX) in torchvision.models.list_models(torchvision.models)
    return name in CUSTOM_BACKBONES or timm.is_model(name)


class ImageClassifierNetwork(nn.Module):
    """Maps square uint8 NHWC images to embeddings."""

    def __init__(
        self, name: str, size_px: int, label_count: int, pretrained: bool, dropout: float = 0
    ) -> None:
        super().__init__()
        self.trunk = _create_backbone(name, size_px, pretrained).eval()
        with torch.no_grad():
            self.embedding_size = self(torch.zeros((1, size_px, size_px, 3), dtype=torch.uint8)).shape[1]
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self.embedding_size, label_count)
        # A random head's first gradients would degrade the pretrained features.
        nn.init.zeros_(self.head.weight)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.trunk(images)
        # In training mode, Inception and GoogLeNet also return their auxiliary outputs.
        embeddings: Tensor = outputs[0] if isinstance(outputs, tuple) else outputs
        return embeddings

    def compute_loss(self, images: Tensor, target_probabilities: Tensor) -> Tensor:
        return self.compute_head_loss(self(images), target_probabilities)

    def compute_head_loss(self, embeddings: Tensor, target_probabilities: Tensor) -> Tensor:
        return functional.cross_entropy(self.head(self.dropout(embeddings)).float(), target_probabilities)


def _create_backbone(name: str, size_px: int, pretrained: bool) -> nn.Module:
    match name:
        case "dvgg-16" | "dvgg-16-plain":
            return create_dvgg_16(pretrained, deformable=name == "dvgg-16")
        case "vgg-16":
            return create_vgg_16(pretrained, size_px)
        case "seven-layer":
            return _create_seven_layer_backbone(size_px)
    if name.startswith(TORCHVISION_PREFIX):
        return _create_torchvision_backbone(name.removeprefix(TORCHVISION_PREFIX), pretrained)
    return _create_timm_backbone(name, size_px, pretrained)


def _create_timm_backbone(name: str, size_px: int, pretrained: bool) -> nn.Sequential:
    options: dict[str, Any] = {}
    # A transformer is built for one input size.
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = size_px
    backbone: Any = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    normalization = InputNormalization(backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
    return nn.Sequential(normalization, backbone)


def _create_torchvision_backbone(name: str, pretrained: bool) -> nn.Sequential:
    """Return the model without its last dense layer. SqueezeNet has none, and embeds in its 1,000 outputs."""
    backbone: nn.Module = torchvision.models.get_model(name, weights="DEFAULT" if pretrained else None)
    dense_paths = [path for path, layer in backbone.named_modules() if isinstance(layer, nn.Linear)]
    if dense_paths:
        backbone.set_submodule(dense_paths[-1], nn.Identity())
    return nn.Sequential(InputNormalization(), backbone)


def _create_seven_layer_backbone(size_px: int) -> nn.Sequential:
    """Return four convolutions and two dense layers. The head is the seventh layer."""
    layers: list[nn.Module] = [InputNormalization()]
    feature_map_size = size_px
    for input_channels, output_channels in ((3, 32), (32, 64), (64, 128), (128, 128)):
        convolution = initialize_kaiming(nn.Conv2d(input_channels, output_channels, 5))
        layers += [convolution, nn.ReLU(), nn.MaxPool2d(2)]
        feature_map_size = (feature_map_size - 4) // 2
    layers.append(nn.Flatten())
    for input_size, output_size in ((128 * feature_map_size**2, 1024), (1024, 512)):
        layers += [initialize_kaiming(nn.Linear(input_size, output_size)), nn.ReLU()]
    return nn.Sequential(*layers)
