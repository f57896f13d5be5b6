"""Export torchvision's Faster or Mask R-CNN, with a ResNet FPN backbone and seeded heads."""

import argparse
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import backbone_utils, faster_rcnn, mask_rcnn

import trtpool.torch
from reid import PRETRAINED, download_resnet50

ARCHITECTURES = ("faster", "mask")
IMAGE_SIZES = {"tiny": (96, 128), "resnet50": (800, 1333)}
_MAX_OBJECTNESS_LOGIT = 6.0


def create_detector(architecture: str, backbone: str, seed: int = 0, **options: Any) -> Any:
    """Return the model in evaluation mode. `options` are those of torchvision's FasterRCNN."""
    torch.manual_seed(seed)
    has_masks = architecture == "mask"
    arguments = _get_resnet50_arguments() if backbone == "resnet50" else _get_tiny_arguments(has_masks)
    model = (detection.MaskRCNN if has_masks else detection.FasterRCNN)(**arguments | options).eval()
    image = torch.rand(3, *IMAGE_SIZES[backbone])
    _calibrate_heads(model, image)
    _limit_objectness(model, image)
    return model


def _get_resnet50_arguments() -> dict[str, Any]:
    resnet = torchvision.models.resnet50(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    resnet.load_state_dict({name: torch.from_numpy(array) for name, array in download_resnet50().items()})
    stage_names = {f"layer{level + 1}": str(level) for level in range(4)}
    return {
        "backbone": backbone_utils.BackboneWithFPN(resnet, stage_names, [256, 512, 1024, 2048], 256),
        "num_classes": 91,
    }


def _get_tiny_arguments(has_masks: bool) -> dict[str, Any]:
    channels, class_count = 8, 4
    stages = OrderedDict(
        (f"stage{index}", nn.Sequential(nn.Conv2d(channels if index else 3, channels, 3, 2, 1), nn.ReLU()))
        for index in range(5)
    )
    stage_names = {f"stage{level + 1}": str(level) for level in range(4)}
    arguments = {
        "backbone": backbone_utils.BackboneWithFPN(nn.Sequential(stages), stage_names, [channels] * 4, channels),
        "min_size": 200,
        "max_size": 300,
        "rpn_pre_nms_top_n_test": 100,
        "rpn_post_nms_top_n_test": 60,
        "box_head": faster_rcnn.TwoMLPHead(channels * 7 * 7, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, class_count),
        "box_detections_per_img": 20,
    }
    if has_masks:
        arguments["mask_head"] = mask_rcnn.MaskRCNNHeads(channels, (channels,), 1)
        arguments["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(channels, channels, class_count)
    return arguments


def _calibrate_heads(model: Any, image: torch.Tensor) -> None:
    """Scale each head's last layer so that its outputs on `image` are spread as a trained model's are."""
    rpn_head, heads = model.rpn.head, model.roi_heads
    target_deviations = {
        rpn_head.cls_logits: 2.0,
        rpn_head.bbox_pred: 0.3,
        heads.box_predictor.cls_score: 2.0,
        heads.box_predictor.bbox_pred: 1.0,
        **({heads.mask_predictor.mask_fcn_logits: 2.0} if heads.has_mask() else {}),
    }

    def rescale_layer(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if output.numel() and (deviation := target_deviations.pop(layer, None)):
            layer.bias -= output.transpose(0, 1).flatten(1).mean(1)  # or one class would win everywhere
            factor = deviation / layer.forward(*inputs).std()
            layer.weight *= factor
            layer.bias *= factor
            return layer.forward(*inputs)
        return output

    hooks = [layer.register_forward_hook(rescale_layer) for layer in target_deviations]
    with torch.no_grad():
        model([image])
    for hook in hooks:
        hook.remove()


def _limit_objectness(model: Any, image: torch.Tensor) -> None:
    """Keep the sigmoid from saturating. Scores would tie at the last proposal, and PyTorch's sort is not stable."""
    with torch.no_grad():
        features = model.backbone(model.transform([image])[0].tensors)
        max_logit = max(logits.max() for logits in model.rpn.head(list(features.values()))[0])
        for parameter in model.rpn.head.cls_logits.parameters():
            parameter *= _MAX_OBJECTNESS_LOGIT / max_logit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the .onnx file to write")
    parser.add_argument("--architecture", choices=ARCHITECTURES, default="faster", help="(default: %(default)s)")
    parser.add_argument(
        "--backbone", choices=IMAGE_SIZES, default="tiny", help=f"tiny has random weights; resnet50 is {PRETRAINED}"
    )
    parser.add_argument("--dynamic-batch", action="store_true", help="leave the batch size to the build")
    args = parser.parse_args()
    model, images = create_detector(args.architecture, args.backbone), torch.rand(1, 3, *IMAGE_SIZES[args.backbone])
    trtpool.torch.export(model, images, args.output, dynamic_shapes=({0: "batch"},) if args.dynamic_batch else None)


if __name__ == "__main__":
    main()
