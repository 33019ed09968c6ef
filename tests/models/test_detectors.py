"""torchvision's detectors, whose results' sizes depend on the image."""

import pytest
import torch
import torchvision
from torchvision.models import detection

import taper
from oracle import assert_close_to_largest, to_taper, to_torch

SMALL = {"weights_backbone": None, "num_classes": 4, "min_size": 96, "max_size": 128}
DETECTORS = {
    "ssdlite": lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4),
    "retinanet": lambda: detection.retinanet_resnet50_fpn(**SMALL),
    "fcos": lambda: detection.fcos_resnet50_fpn(**SMALL),
    "faster-rcnn": lambda: detection.fasterrcnn_mobilenet_v3_large_320_fpn(**SMALL, rpn_score_thresh=0),
}


def calibrated(name, image):
    """With statistics that keep activations in range, and scores that rounding does not reorder."""
    torch.manual_seed(0)
    model = DETECTORS[name]().eval()
    norms = [part for part in model.modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "cls_" in key or "classification_head" in key:
                parameter.normal_(std=0.01 if name == "retinanet" else 0.05)
        model([image, image.flip(1, 2)])
    return model.eval()


@pytest.mark.parametrize("name", DETECTORS)
def test_detector_with_and_without_detections(name, tmp_path):
    image = torch.rand(3, 96, 128, generator=torch.Generator().manual_seed(1))
    model = calibrated(name, image)
    owner = getattr(model, "roi_heads", model)
    owner.detections_per_img = 10
    taper.export.module(model, [image], path=tmp_path / "model.pt2")
    program, other = taper.load(tmp_path / "model.pt2"), image.flip(2)
    (found,), (expected,) = program([other]), model([other])
    assert len(expected["labels"]) == 10 and found["labels"].tolist() == expected["labels"].tolist()
    assert_close_to_largest([found["boxes"], found["scores"]], [expected["boxes"], expected["scores"]], 1e-3)

    # The same graph, with weights that see only background.
    for parameters in (dict(model.named_parameters()), dict(program.named_parameters())):
        with torch.no_grad(), taper.no_grad():
            for key, parameter in parameters.items():
                if key.endswith("bias") and (
                    "cls_logits" in key or "cls_score" in key or "classification_head" in key
                ):
                    parameter[:] = -1e4
                    parameter[::4] = 0 if name in ("ssdlite", "faster-rcnn") else -1e4
    (found,), (expected,) = to_torch(program([other])), model([other])
    assert expected["boxes"].shape == (0, 4)
    torch.testing.assert_close(dict(found), expected)


def boxes(count, side):
    corners = torch.rand(count, 2, 2, dtype=torch.float64) * side * 1.2 - side / 10
    return corners.sort(1)[0].flatten(1)


def assert_same_with_gradients(name, floats, *rest):
    def run(library, operator, inputs):
        inputs = [t.requires_grad_() for t in inputs]
        result = operator(*inputs, *(rest if library is torch else to_taper(rest)))
        return result, library.autograd.grad(result.sin().sum(), inputs, materialize_grads=True)

    actual = run(taper, getattr(taper.ops.torchvision, name), to_taper(floats))
    torch.testing.assert_close(to_torch(actual), run(torch, getattr(torch.ops.torchvision, name), floats))


@pytest.mark.parametrize("count", [0, 1, 300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nms(count, dtype):
    torch.manual_seed(0)
    arguments = boxes(count, 50).to(dtype), torch.rand(count, dtype=dtype).round(decimals=1), 0.3
    assert (
        taper.ops.torchvision.nms(*to_taper(arguments)).tolist() == torchvision.ops.nms(*arguments).tolist()
    )


@pytest.mark.parametrize("samples", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align(samples, aligned):
    torch.manual_seed(0)
    regions = torch.cat([torch.randint(2, (9, 1)), boxes(9, 24)], 1)
    image = torch.randn(2, 5, 11, 13, dtype=torch.float64)
    assert_same_with_gradients("roi_align", [image], regions, 0.5, 3, 2, samples, aligned)
    with pytest.raises(IndexError, match="is in image 1"):
        taper.ops.torchvision.roi_align(*to_taper([image[:1], regions]), 0.5, 3, 2, samples, aligned)


@pytest.mark.parametrize(("groups", "offset_groups", "use_mask"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(groups, offset_groups, use_mask):
    torch.manual_seed(0)
    shapes = [
        (2, 6, 7, 9),
        (4, 6 // groups, 3, 2),
        (2, 12 * offset_groups, 4, 7),
        (2, 6 * offset_groups, 4, 7),
        (4,),
    ]
    floats = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    assert_same_with_gradients("deform_conv2d", floats, 2, 1, 1, 0, 1, 2, groups, offset_groups, use_mask)
