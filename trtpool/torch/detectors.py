"""torchvision's Faster and Mask R-CNN, reimplemented with fixed shapes.

The model's own modules compute the features, proposals, boxes and masks. What they do in Python over lists of varying
length is done here on padded batches, with trtpool's NMS and ROI nodes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign

from trtpool.errors import require
from trtpool.tensors import get_next_float32
from trtpool.torch.mask_pasting import paste_masks
from trtpool.torch.multi_scale import pool_multi_scale

_MAX_TOP_K = 3840  # TensorRT's limit
_MIN_DETECTION_SIZE = 1e-2  # fixed in RoIHeads.postprocess_detections
# The methods that are reimplemented here. An override of one would be ignored.
_REIMPLEMENTED_METHODS = {
    "": (GeneralizedRCNN, ("forward",)),
    "transform": (GeneralizedRCNNTransform, ("forward", "resize", "batch_images", "postprocess")),
    "rpn": (RegionProposalNetwork, ("forward", "filter_proposals", "_get_top_n_idx")),
    "roi_heads": (RoIHeads, ("forward", "postprocess_detections")),
    "roi_heads.box_roi_pool": (MultiScaleRoIAlign, ("forward",)),
    "roi_heads.mask_roi_pool": (MultiScaleRoIAlign, ("forward",)),
}


def stack_images(arguments: Sequence[Any]) -> Tensor:
    """Return the example input as one batch. torchvision's own form, a list of images, is accepted too."""
    images = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    shapes = [tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__ for image in images]
    ranks = {image.ndim if isinstance(image, Tensor) and image.is_floating_point() else 0 for image in images}
    require(
        len(set(shapes)) == 1 and (ranks == {3} or (ranks == {4} and len(images) == 1)),
        f"the example inputs are {shapes}. Pass a detector one float batch [N, 3, H, W], or images of one size.",
    )
    return torch.stack(list(images)) if ranks == {3} else images[0]


class FixedShapeDetector(torch.nn.Module):
    """`model`, for images of the example's height and width. It must be in evaluation mode."""

    def __init__(self, model: GeneralizedRCNN, example_images: Tensor) -> None:
        super().__init__()
        _check_reimplemented_methods(model)
        require(
            not model.roi_heads.has_keypoint(),
            "the model has a keypoint head, which cannot be exported. Set model.roi_heads.keypoint_head to None.",
        )
        dtypes = {str(tensor.dtype) for tensor in (example_images, *model.parameters())}
        require(
            dtypes == {"torch.float32"},  # float16 cannot hold box coordinates
            f"the detector and its example have the dtypes {sorted(dtypes)}. Call .float() on both. For half "
            'precision, build with --fp16 (in Python: precision="fp16").',
        )
        channel_count = len(model.transform.image_mean)
        require(
            example_images.shape[1] in (1, channel_count) or channel_count == 1,
            f"the example has the shape {list(example_images.shape)}. Pass a batch [N, {channel_count}, H, W].",
        )
        self.model, self.training = model, False
        self.image_size = tuple(example_images.shape[2:])
        with torch.no_grad():
            image_list, _ = model.transform([example_images[0]])
            self.resized_size, self.padded_size = tuple(image_list.image_sizes[0]), image_list.tensors.shape[2:]
            feature_maps = list(self._compute_features(image_list.tensors).values())
            self.register_buffer("anchors", model.rpn.anchor_generator(image_list, feature_maps)[0])

    @property
    def output_names(self) -> list[str]:
        return ["num_detections", "boxes", "scores", "labels", *["masks"] * self.model.roi_heads.has_mask()]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        require(
            not any(isinstance(size, torch.SymInt) for size in images.shape[1:]),
            "a detector's image size is fixed at export. Make only axis 0 dynamic in dynamic_shapes.",
        )
        features = self._compute_features(self._preprocess(images))
        boxes, scores, labels, indices, count = self._detect_objects(features, *self._generate_proposals(features))
        ratios = boxes.new_tensor(self.image_size[::-1] * 2) / boxes.new_tensor(self.resized_size[::-1] * 2)
        outputs = count, boxes * ratios, scores, labels.long()
        if not self.model.roi_heads.has_mask():
            return outputs
        masks = self._predict_masks(features, boxes, labels, indices >= 0)
        masks = paste_masks(masks, outputs[1].flatten(0, 1), self.image_size)
        return *outputs, masks.reshape(*labels.shape, 1, *self.image_size)

    def _preprocess(self, images: Tensor) -> Tensor:
        images = self.model.transform.normalize(images)
        if self.resized_size != self.image_size:
            images = functional.interpolate(images, self.resized_size, mode="bilinear", align_corners=False)
        bottom, right = (padded - size for padded, size in zip(self.padded_size, self.resized_size, strict=True))
        return functional.pad(images, (0, right, 0, bottom)) if bottom or right else images

    def _compute_features(self, images: Tensor) -> Mapping[str, Tensor]:
        features = self.model.backbone(images)
        return {"0": features} if isinstance(features, Tensor) else features

    def _generate_proposals(self, features: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the proposals, [N, P, 4], and whether each is valid, [N, P]. Each level is a class of the NMS."""
        rpn, first_anchor = self.model.rpn, 0
        level_logits, level_deltas, level_anchors = [], [], []
        for logits, deltas in zip(*rpn.head(list(features.values())), strict=True):
            anchor_count = math.prod(logits.shape[1:])
            logits = logits.permute(0, 2, 3, 1).reshape(-1, anchor_count)
            logits, indices = _select_top_k(logits, min(rpn.pre_nms_top_n(), anchor_count))
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, anchor_count, 4)
            level_logits.append(logits)
            level_deltas.append(deltas.gather(1, indices[..., None].expand(-1, -1, 4)))
            level_anchors.append(functional.embedding(indices + first_anchor, self.anchors))
            first_anchor += anchor_count

        deltas, anchors = torch.cat(level_deltas, 1), torch.cat(level_anchors, 1)
        boxes = self._decode_boxes(rpn.box_coder, deltas.reshape(-1, 4), anchors.reshape(-1, 4)).reshape(deltas.shape)
        # Saturated scores tie often. With the levels in sequence, ties are ordered as by torchvision's nms.
        padded_scores = [
            functional.pad(logits.sigmoid()[..., None], (level, len(level_logits) - 1 - level), value=-1)
            for level, logits in enumerate(level_logits)
        ]
        proposals, _, _, indices, _ = _add_nms(
            boxes,
            torch.cat(padded_scores, 1),
            min(rpn.post_nms_top_n(), boxes.shape[1]),
            iou_threshold=rpn.nms_thresh,
            score_threshold=get_next_float32(max(rpn.score_thresh, 0), -math.inf),
            min_size=rpn.min_size,
        )
        return proposals, indices >= 0

    def _detect_objects(self, features: Mapping[str, Tensor], proposals: Tensor, is_valid: Tensor) -> Sequence[Tensor]:
        heads = self.model.roi_heads
        logits, deltas = heads.box_predictor(
            heads.box_head(self._pool_rois(heads.box_roi_pool, features, proposals, is_valid))
        )
        boxes = self._decode_boxes(heads.box_coder, deltas, proposals.flatten(0, 1))
        shape = *is_valid.shape, logits.shape[1]
        return _add_nms(
            boxes.reshape(*shape, 4),
            torch.where(is_valid[..., None], logits.softmax(1).reshape(shape), -math.inf),
            heads.detections_per_img,
            iou_threshold=heads.nms_thresh,
            score_threshold=heads.score_thresh,
            min_size=_MIN_DETECTION_SIZE,
            background_class=0,
        )

    def _predict_masks(self, features: Mapping[str, Tensor], boxes: Tensor, labels: Tensor, is_valid: Tensor) -> Tensor:
        """Return the mask of each detection's class, [N * K, M, M], or zeros for padding."""
        heads = self.model.roi_heads
        logits = heads.mask_predictor(heads.mask_head(self._pool_rois(heads.mask_roi_pool, features, boxes, is_valid)))
        rows = torch.arange(logits.shape[0], device=logits.device) * logits.shape[1] + labels.flatten()
        return torch.where(is_valid.reshape(-1, 1, 1), logits.flatten(0, 1).index_select(0, rows).sigmoid(), 0)

    def _pool_rois(self, pooler: Any, features: Mapping[str, Tensor], boxes: Tensor, is_valid: Tensor) -> Tensor:
        """Padding gets the batch index -1, for which nothing is read."""
        batch_indices = torch.where(is_valid, torch.arange(boxes.shape[0], device=boxes.device)[:, None], -1)
        rois = torch.cat([batch_indices[..., None].to(boxes.dtype), boxes], 2).flatten(0, 1)
        return pool_multi_scale(pooler, features, rois, self.resized_size[0])

    def _decode_boxes(self, box_coder: Any, deltas: Tensor, reference_boxes: Tensor) -> Tensor:
        """Return boxes that are clipped to the resized image, one to a row."""
        boxes = box_coder.decode_single(deltas, reference_boxes).reshape(-1, 4)
        return torch.minimum(boxes.clamp(min=0), boxes.new_tensor(self.resized_size[::-1] * 2))


def _check_reimplemented_methods(model: GeneralizedRCNN) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, (expected_class, method_names) in _REIMPLEMENTED_METHODS.items():
        for name in method_names if path in modules else ():
            require(
                getattr(getattr(modules[path], name, None), "__func__", None) is getattr(expected_class, name),
                f"model.{path}{'.' * bool(path)}{name} is not {expected_class.__name__}'s own, so the detector cannot "
                "be exported whole. Remove the override, or export the backbone and the heads separately.",
            )


def _select_top_k(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    top_values, indices = values.topk(min(count, _MAX_TOP_K), 1)
    if count <= _MAX_TOP_K:
        return top_values, indices
    next_values, next_indices = _select_top_k(values.scatter(1, indices, -math.inf), count - _MAX_TOP_K)
    return torch.cat([top_values, next_values], 1), torch.cat([indices, next_indices], 1)


def _add_nms(
    boxes: Tensor, scores: Tensor, output_size: int, background_class: int = -1, **thresholds: float
) -> Sequence[Tensor]:
    attributes = {name: float(value) for name, value in thresholds.items()}
    shape = scores.shape[0], output_size
    outputs = torch.onnx.ops.symbolic_multi_out(
        "trtpool::BatchedNMS",
        [boxes, scores],
        {"max_output_boxes": output_size, "background_class": background_class, **attributes},
        dtypes=[boxes.dtype, scores.dtype, *[torch.int32] * 3],
        shapes=[(*shape, 4), shape, shape, shape, shape[:1]],
        version=1,
    )
    return [output.to(boxes.device) for output in outputs]
