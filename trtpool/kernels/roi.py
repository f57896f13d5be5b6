"""The variants of an ROI operator, whatever its geometry."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trtpool.kernels.formats import LINEAR, channels_last, pitch
from trtpool.kernels.kernel import (
    SHARED_BYTES,
    VECTOR_BYTES,
    Constants,
    Kernel,
    Launch,
    Variant,
    ceil_div,
    power_of_two,
    read_as,
)
from trtpool.ops.base import Operand
from trtpool.ops.boxes import RoiOperator
from trtpool.tensors import DTYPES, Shape

_DIRECT_BLOCK = 128
_ROUND, _BOX_BYTES = 256, 32  # the boxes that a staging block holds at a time
_BUFFER_BYTES = 16 * 1024
_TABLE_BLOCK = 256
_TAP_GROUP_SIZE = 4
_MAX_TABLE_BINS = 64  # along an axis
_ROW_SUM_BYTES = 28 * 1024
_FEW_BOXES = 32  # of an image. Fewer may leave most of a staged plane unread
_USUAL_BOXES = 300  # where their number depends on the data


@dataclass(frozen=True)
class Layout:
    """A pitch is the room for one cell's channels, or 0 where each channel is a plane."""

    formats: tuple[str, str] = (LINEAR, LINEAR)
    pitch: int = 0
    output_pitch: int = 0


@dataclass(frozen=True)
class Roi:
    """`header` and `constants` define the geometry. The operands are the node's inputs."""

    operator: RoiOperator
    operands: Sequence[Operand]
    header: str
    constants: Constants
    groups: Sequence[int] = (1, 1)  # of the channels of a position-sensitive operator
    parts: int = 1  # of a box, each with channels of its own, where every bin reads all parts
    maximum: bool = False
    max_of_samples: bool = False  # rather than of their weighted corners
    is_rotated: bool = False
    # If a bin is a separable weighted sum: its most taps along an axis, or 0 if that depends on the ROI.
    tap_count: int | None = None
    has_offsets: bool = False
    blocks_to_fill_a_gpu: float = 512

    def kernel(self) -> Kernel:
        counts = [{self.operator.nchw(shape)[1] for shape in self.operands[0].bounds}]
        if self.has_offsets:
            counts += [{shape[axis] for shape in self.operands[2].bounds} for axis in (1, 2)]
        if any(len(count) > 1 or -1 in count for count in counts):
            return Kernel([], "the kernel needs fixed numbers of channels and offsets")
        variants = {str(variant): variant for layout in self._layouts() for variant in self._variants(layout)}
        return Kernel(list(variants.values()))

    @cached_property
    def _level_count(self) -> int:
        return self.operator.get_level_count(len(self.operands))

    @cached_property
    def _usual(self) -> Shape:
        return self.operator.nchw(self.operands[0].bounds.opt)

    @cached_property
    def depth(self) -> int:
        return self._usual[1] // (math.prod(self.groups) * self.parts)

    @property
    def _itemsize(self) -> int:
        return self.operands[0].dtype.itemsize

    @property
    def _classes(self) -> int:
        return self.operands[2].bounds.opt[1] // 2 if self.has_offsets else 0

    @property
    def _is_sensitive(self) -> bool:
        """Whether neighbouring input channels serve different bins."""
        return math.prod(self.groups) > 1

    def _sharing_taps(self, most: int) -> int:
        """How many neighbouring output channels, up to a power of two, always have the same taps."""
        return math.gcd(most, self.depth // self._classes) if self._classes > 1 else most

    def _layouts(self) -> Iterator[Layout]:
        channels = self._usual[1]
        if self.operator.channels_last:  # the node's own layout, which to TensorRT is LINEAR
            yield Layout(pitch=channels, output_pitch=self.depth)
            return
        yield Layout()
        name = channels_last(self.operands[0].dtype, 4)
        assert name
        both = Layout((name, name), pitch(name, channels), pitch(name, self.depth))
        wide = self._packed(both)
        if not self._is_sensitive and ceil_div(self.depth, wide) * wide == both.output_pitch:  # it fills the padding
            yield both
        yield Layout((name, LINEAR), both.pitch)

    def _packed(self, layout: Layout) -> int:
        """The channels that one load can take."""
        part = self.depth if self.parts > 1 else 0
        return self._sharing_taps(math.gcd(VECTOR_BYTES // self._itemsize, layout.pitch, layout.output_pitch, part))

    def _variants(self, layout: Layout) -> Iterator[Variant]:
        packed = layout.pitch and not self._is_sensitive
        # A staging block has too few channels to write whole sectors of a channels-last output.
        staged = [] if packed and layout.output_pitch else list(self._staged(layout))
        if self.tap_count is not None and (variants := list(self._create_table_variants(layout))):
            yield from variants + staged[:1]
            return
        if packed:
            yield from staged[:1]
            wide = self._packed(layout)
            for packs in 8, 32:
                yield self._direct(layout, wide, packs, packed=True)
            return
        yield from staged
        # Tactics are not timed on real boxes, so one that is surely slower on those is not offered.
        if not staged or self._boxes < _FEW_BOXES * self._usual[0]:
            wide = self._sharing_taps(power_of_two(self.depth, 1, 8))
            for lanes in (
                (1,) if self._is_sensitive or self.is_rotated or self.max_of_samples else (4,) if staged else (4, 1)
            ):
                yield self._direct(layout, wide, 4, lanes)

    @property
    def _boxes(self) -> int:
        count = self.operands[self._level_count].bounds.opt[0]
        return count if count >= 0 else _USUAL_BOXES

    def _get_tile_launch(self, tile: int) -> Callable[..., Launch]:
        """One block for each ROI and `tile` output channels."""
        return lambda *shapes: Launch(shapes[self._level_count][0] * ceil_div(self.depth, tile), self.scalars(*shapes))

    def _direct(
        self, layout: Layout, wide: int, packs: int, lanes: int = 1, packed: bool = False, max_taps: int = 0
    ) -> Variant:
        bins, block = math.prod(self.operator.pooled), _TABLE_BLOCK if max_taps else _DIRECT_BLOCK
        tile = wide * min(max(packs, ceil_div(block, bins * lanes)), ceil_div(self.depth, wide))
        # Otherwise a warp's stores are neighbours already.
        scattered = not layout.output_pitch and (packed or lanes > 1)
        table_bytes = sum(self.operator.pooled) * (8 * max_taps + 16)
        free_bytes = SHARED_BYTES - table_bytes - 2 * _BOX_BYTES
        buffer_limit = min(2 * _BUFFER_BYTES, free_bytes) if max_taps else _BUFFER_BYTES
        buffered = scattered and tile * bins * self._itemsize <= buffer_limit
        constants = {"WIDE": wide, "LANES": lanes, "TILE": tile, "PACKED": packed, "BUFFERED": buffered, "BLOCK": block}
        label = f"{'tap tables' if max_taps else 'direct'}, {tile} channels" + f", {lanes} lanes" * (lanes > 1)
        launch = self._get_tile_launch(tile)
        return self.variant(label, "roi_direct.cu", launch, layout, **constants, **self._get_table_constants(max_taps))

    def _get_table_constants(self, max_taps: int) -> dict[str, int]:
        return {"MAX_TAPS": max_taps, "TAPS_CAN_OVERFLOW": not 0 < (self.tap_count or 0) <= max_taps}

    def _create_table_variants(self, layout: Layout) -> Iterator[Variant]:
        """The variants that compute an ROI's taps once, if its tables fit in shared memory."""
        rows, columns = self.operator.pooled
        capacity = 16 if layout.pitch else 8
        max_taps = ceil_div(self.tap_count or capacity, _TAP_GROUP_SIZE) * _TAP_GROUP_SIZE
        if max(rows, columns) > _MAX_TABLE_BINS or max_taps > capacity:
            return
        if layout.pitch:
            for packs in 8, 32 if layout.output_pitch else 4:
                yield self._direct(layout, self._packed(layout), packs, packed=True, max_taps=max_taps)
        elif channel_capacity := _ROW_SUM_BYTES // (rows * (columns * max_taps | 1) * 4):
            for tile in (power_of_two(min(channel_capacity // divisor, self.depth), 1, 64) for divisor in (1, 2)):
                yield self._create_separable_variant(tile, max_taps)

    def _create_separable_variant(self, tile: int, max_taps: int) -> Variant:
        constants = {"WIDE": min(tile, 2), "TILE": tile, "BLOCK": _TABLE_BLOCK, **self._get_table_constants(max_taps)}
        label, launch = f"two passes, {tile} channels", self._get_tile_launch(tile)
        return self.variant(label, "roi_separable.cu", launch, Layout(), **constants)

    def _staged(self, layout: Layout) -> Iterator[Variant]:
        _, _, height, width = self.operator.nchw(self.operands[0].bounds.max)
        if self.parts > 1 or self._level_count > 1 or self.is_rotated or min(height, width) <= 0:
            return
        fitting = (SHARED_BYTES - _ROUND * _BOX_BYTES - 64) // (height * width * self._itemsize)
        if not fitting:
            return
        # A whole sector of each box's outputs, or what one load from shared memory can take.
        widest = (2 if self._is_sensitive and not layout.pitch else 1) * VECTOR_BYTES // self._itemsize
        planes = power_of_two(min(fitting, 2 * self._usual[1] - 1), 1, widest)
        wide = planes if not self._is_sensitive and self._sharing_taps(planes) == planes else 1
        blocks = ceil_div(self._usual[1], planes)
        slices = power_of_two(min(self.blocks_to_fill_a_gpu / blocks / max(self._usual[0], 1), self._boxes / 16), 1, 64)
        for count, threads in (slices, 2 * _ROUND), ((slices // 2, 2 * _ROUND) if slices > 1 else (1, _ROUND)):

            def launch(*shapes: Sequence[Any], count: int = count) -> Launch:
                images, height, width, _boxes = scalars = self.scalars(*shapes)
                shared_bytes = height * width * (planes * self._itemsize) + VECTOR_BYTES
                return Launch(images * (blocks * count), scalars, shared_bytes)

            constants = {"WIDE": wide, "PLANES": planes, "SLICES": count, "ROUND": _ROUND, "BLOCK": threads}
            label = f"staged, {planes} planes, " + (f"{count} slices" if count > 1 else f"{threads} threads")
            yield self.variant(label, "roi_staged.cu", launch, layout, **constants)

    def scalars(self, *shapes: Sequence[Any]) -> tuple[Any, ...]:
        feature_maps = [self.operator.nchw(shape) for shape in shapes[: self._level_count]]
        sizes = (size for shape in feature_maps for size in shape[2:])
        return feature_maps[0][0], *sizes, shapes[self._level_count][0]

    def variant(self, label: str, file: str, launch: Callable[..., Launch], layout: Layout, **tuning: int) -> Variant:
        operator, level_count = self.operator, self._level_count
        rois, *third = self.operands[level_count:]
        dtypes, has_indices = [*[self.operands[0].dtype] * level_count, read_as(rois.dtype)], operator.has_batch_input
        column_count = max(rois.bounds.opt[1], len(operator.roi_fields) - has_indices)
        if has_indices or self.has_offsets:
            dtypes.append(DTYPES["INT64"] if has_indices else read_as(third[0].dtype))
        constants = {
            **self.constants,
            **dict(
                zip(("BINS_Y", "BINS_X", "GROUPS_Y", "GROUPS_X"), (*self.operator.pooled, *self.groups), strict=True)
            ),
            "LEVELS": level_count,
            "SCALES": tuple(float(operator.get_scale(level, 0)) for level in range(level_count)),
            "SCALE_PER_PIXEL": operator.get_scale(0, 1) != operator.get_scale(0, 0),
            **({"THRESHOLDS": operator.thresholds} if operator.thresholds else {}),
            "ROI_COLUMNS": column_count,
            "HAS_LEVEL_KEY": column_count > len(operator.roi_fields),
            "CHANNELS": self._usual[1],
            "DEPTH": self.depth,
            "MAXIMUM": self.maximum,
            "MAX_OF_SAMPLES": self.max_of_samples,
            "HAS_INDICES": has_indices,
            "CLASSES": self._classes,
            "PARTS": third[0].bounds.opt[2] if self.has_offsets else 0,
            "PITCH": layout.pitch,
            "OUTPUT_PITCH": layout.output_pitch,
            **tuning,
        }
        return Variant(
            label, (self.header, file), dtypes, constants, operator.output_shape, launch, layout.formats, level_count
        )
