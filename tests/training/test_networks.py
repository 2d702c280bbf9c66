"""The networks' structure against their papers, and the values of their box arithmetic."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

from trapd.bundles.manifest import EmbeddingGraph
from trapd_models.anchors import AnchorGrid, decode_boxes, unpad_targets
from trapd_models.center_point import CenterPointDetector
from trapd_models.deformable_vgg import OFFSET_DIVISOR, DeformableConvolution, create_dvgg_16
from trapd_models.image_classifier import ImageClassifierNetwork
from trapd_models.segmenter import AtrousResNet
from trapd_models.ssd import SingleShotDetector
from trapd_training.export.onnx_export import ExportMismatchError, check_against_torch, export_graph
from trapd_training.recipes import load_recipe
from trapd_training.tasks.base import create_classifier

IMAGES = torch.tensor(np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))


def find_layers(network, layer_type):
    return [layer for layer in network.modules() if isinstance(layer, layer_type)]


@pytest.fixture
def displaced_convolution():
    """A deformable convolution whose taps are displaced by several pixels."""
    torch.manual_seed(0)
    layer = DeformableConvolution(nn.Conv2d(3, 5, 3, padding=1))
    nn.init.normal_(layer.offsets.weight, std=8)
    return layer


def test_dvgg_16_has_six_plain_and_four_deformable_convolutions_and_no_dense_layer():
    network = create_dvgg_16(pretrained=False)
    convolution_types = [
        type(layer) for layer in network if isinstance(layer, nn.Conv2d | DeformableConvolution)
    ]
    assert convolution_types == [nn.Conv2d] * 6 + [DeformableConvolution] * 4
    assert len(find_layers(network, DeformConv2d)) == 4
    assert len(find_layers(network, nn.MaxPool2d)) == 5
    assert find_layers(network, nn.Linear) == []


@torch.no_grad()
def test_dvgg_16_equals_plain_variant_at_zero_offset():
    deformable = create_dvgg_16(pretrained=False)
    plain = create_dvgg_16(pretrained=False, deformable=False)
    weights = deformable.state_dict()
    plain.load_state_dict(
        {key.replace("convolution.", ""): weights[key] for key in weights if "offsets" not in key}
    )
    torch.testing.assert_close(deformable(IMAGES), plain(IMAGES), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_deformable_convolution_matches_torchvision(displaced_convolution):
    features = torch.randn(2, 3, 7, 9)
    offsets = displaced_convolution.offsets(features) / OFFSET_DIVISOR
    assert offsets.abs().mean() > 1
    expected = displaced_convolution.convolution(features, offsets)
    torch.testing.assert_close(displaced_convolution(features), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_deformable_convolution_export_matches_torch_until_offsets_change(displaced_convolution):
    network = ImageClassifierNetwork("seven-layer", 76, 2, pretrained=False)
    network.trunk = nn.Sequential(network.trunk[0], displaced_convolution, nn.Flatten())
    graph = EmbeddingGraph(file="graph", head_file="head", batch_limit=2, crop_wh_px=(32, 32))
    graph_bytes = export_graph(graph, network, [])["graph"]
    check_against_torch(network, graph_bytes, [IMAGES.numpy()])

    displaced_convolution.offsets.bias += 4
    with pytest.raises(ExportMismatchError):
        check_against_torch(network, graph_bytes, [IMAGES.numpy()])


@pytest.mark.parametrize(("scale", "expected_mib"), [(4, 90.7), (6, 134), (8, 177)])
def test_res2net_has_published_size_at_22_classes(scale, expected_mib):
    with torch.device("meta"):
        network = create_classifier(load_recipe(f"res2net-{scale}"), 22, pretrained=False)
    size_mib = sum(tensor.nbytes for tensor in network.state_dict().values()) / 2**20
    assert size_mib == pytest.approx(expected_mib, rel=0.01)


def test_seven_layer_network_has_four_5_by_5_convolutions_and_three_dense_layers():
    with torch.device("meta"):
        network = create_classifier(load_recipe("seven-layer-paper"), 60, pretrained=True)
    convolutions = find_layers(network, nn.Conv2d)
    assert [layer.out_channels for layer in convolutions] == [32, 64, 128, 128]
    assert {layer.kernel_size for layer in convolutions} == {(5, 5)}
    assert {layer.padding for layer in convolutions} == {(0, 0)}
    assert len(find_layers(network, nn.Linear)) == 3


def test_atrous_resnet_dilates_last_stage_and_pyramid():
    with torch.device("meta"):
        network = AtrousResNet(3, pretrained=False, width=16)
    assert max(layer.dilation for layer in find_layers(network.stages.layer4, nn.Conv2d)) == (2, 2)
    assert [branch[0].dilation[0] for branch in network.pyramid] == [1, 2, 4, 8]


@pytest.mark.parametrize(("name", "embedding_size"), [("resnet34", 512), ("torchvision:alexnet", 4096)])
def test_classifier_accepts_timm_or_torchvision_backbone(name, embedding_size):
    with torch.device("meta"):
        network = create_classifier(load_recipe("classifier", [f"network={name}"]), 3, pretrained=False)
    assert network.embedding_size == embedding_size


def test_anchor_grid_orders_anchors_by_cell_then_size_then_ratio():
    anchors = AnchorGrid({16: [32, 64]}, [0.5, 2]).generate_anchors([torch.zeros(1, 1, 2, 3)])
    assert len(anchors) == 2 * 3 * 4
    assert anchors[5].tolist() == pytest.approx([24 - 11.31, 8 - 22.63, 24 + 11.31, 8 + 22.63], abs=0.01)
    assert anchors[22].tolist() == pytest.approx([40 - 45.25, 24 - 22.63, 40 + 45.25, 24 + 22.63], abs=0.01)


@pytest.mark.parametrize(
    ("deltas", "expected"),
    [
        ([0, 0, 0, 0], [10, 20, 50, 40]),
        ([1, -5, 0, 0], [14, 10, 54, 30]),
        ([0, 0, 5 * math.log(2), 5 * math.log(0.5)], [-10, 25, 70, 35]),
        ([0, 0, 500, 0], [30 - 1250, 20, 30 + 1250, 40]),
    ],
    ids=["identity", "translation", "scale", "clamped scale"],
)
def test_decode_boxes_applies_rcnn_parameterization(deltas, expected):
    anchor = torch.tensor([10.0, 20, 50, 40])
    box = decode_boxes(torch.tensor(deltas, dtype=torch.float32), anchor, weights=(10, 10, 5, 5))
    assert box.tolist() == pytest.approx(expected, abs=1e-2)


def test_unpad_targets_drops_label_zero():
    boxes = torch.arange(16.0).reshape(2, 2, 4)
    first, second = unpad_targets(boxes, torch.tensor([[2, 0], [0, 0]]))
    assert first["boxes"].tolist() == [[0, 1, 2, 3]]
    assert first["labels"].tolist() == [2]
    assert len(second["boxes"]) == 0


@torch.no_grad()
def test_center_point_detector_decodes_offsets_and_sizes_per_cell():
    network = CenterPointDetector(pretrained=False).eval()
    output_layer = network.head[-1]
    output_layer.weight.zero_()
    output_layer.bias.copy_(torch.tensor([math.log(3), 0.5, -0.25, math.log(2), 0]))
    boxes, scores = network(IMAGES[:1])
    # Cell 6 of the 4 × 4 grid is at row 1, column 2. Its box is 48 × 24 px, centered at (24, 10).
    assert boxes[0, 6].tolist() == pytest.approx([0, -2, 48, 22], abs=1e-4)
    assert scores[0].tolist() == pytest.approx([0.75] * 16)


@torch.no_grad()
def test_ssd_with_zero_head_returns_its_anchors():
    network = SingleShotDetector(3, pretrained=False, sizes_px=[16], ratios=[1], width=8).eval()
    for parameter in network.ssd.head.parameters():
        parameter.zero_()
    boxes, scores = network(IMAGES[:1])
    # The feature maps have 4 × 4, 2 × 2 and 1 × 1 cells.
    assert boxes[0, [0, 16, 20]].tolist() == [[-4, -4, 12, 12], [-8, -8, 24, 24], [-16, -16, 48, 48]]
    torch.testing.assert_close(scores, torch.full((1, 21, 3), 0.25))
