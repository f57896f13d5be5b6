"""The kernels by themselves. Nothing here needs TensorRT."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

from emulation import count_sectors, emulate
from kernel_cases import boxes, gem
from kernel_corners import ALL_CASES, SAMPLE, case
from support import assert_close, noise
from trtpool.kernels.examples import examples
from trtpool.kernels.forms import kernel_for
from trtpool.kernels.kernel import ELEMENT_TYPES, SHARED_BYTES, SOURCES
from trtpool.kernels.launch import run_variant
from trtpool.kernels.nvrtc import compile_ptx, compile_source
from trtpool.ops.base import Operand
from trtpool.ops.gem import GeM
from trtpool.ops.multi_level_roi_align import MultiLevelRoiAlign
from trtpool.ops.psroi_pool import PSROIPool
from trtpool.tensors import Bounds

ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.emulated), pytest.param("cuda", marks=pytest.mark.gpu)])
def launch(request):
    return emulate if request.param == "cpu" else run_variant


def assert_all_variants_pass(launch, kernel, case):
    assert kernel.variants
    for variant in kernel.variants:
        print(variant)
        assert_close(launch(variant, case.arrays), case.expected, case.floor)


def tuned_for(case, usual, largest=None):
    """The case's kernel, for a range of shapes of its first input."""
    x, *others = map(Operand.of, case.arrays)
    return kernel_for(case.operator, Operand(x.dtype, Bounds(usual, usual, largest or usual)), *others)


@pytest.mark.parametrize("name", ALL_CASES)
def test_golden_case(launch, name):
    assert_all_variants_pass(launch, ALL_CASES[name].kernel, ALL_CASES[name])


@pytest.mark.parametrize("shape", [(256, 2048, 2, 2), (256, 2048, 16, 16), (1, 2048, 32, 24), (1, 4, 512, 512)])
def test_gem_is_right_away_from_the_shape_that_it_was_tuned_for(launch, shape):
    small = gem(noise(3, 12, 17, 9))
    assert_all_variants_pass(launch, tuned_for(small, shape), small)


def test_staging_is_right_away_from_the_shape_that_it_was_tuned_for(launch):
    average = case("AdaptiveAvgPool", noise(3, 7, 5, 9), output_size=[2, 3])
    assert_all_variants_pass(launch, tuned_for(average, (64, 511, 4, 4), (64, 512, 9, 9)), average)
    maximum = ALL_CASES["max_roi_bad_rows"]
    assert_all_variants_pass(launch, tuned_for(maximum, (1, 6, 3, 3), (2, 6, 70, 70)), maximum)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
@pytest.mark.parametrize(
    ("operator", "shape"),
    [
        (GeM(), (256, 2048, 16, 8)),
        (GeM(p=2.85), (8, 2048, 64, 48)),
        (PSROIPool(output_dim=81, group_size=7, spatial_scale=0.0625), (1, 3969, 38, 63)),
    ],
)
def test_full_size(operator, shape, dtype):
    arrays = [noise(*shape, dtype=dtype) + 100, boxes(300, 1, 800)][: min(operator.input_counts)]
    want = operator.reference(*arrays)
    for variant in kernel_for(operator, *map(Operand.of, arrays)).variants:
        assert_close(run_variant(variant, arrays), want)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("name", "mistake"), [("gem_defaults", {"scalars": (16, 128, 1)}), ("psroi_basic", {"shared_bytes": 3000})]
)
def test_the_emulation_catches_an_access_out_of_bounds(name, mistake):
    sound = ALL_CASES[name].kernel.variants[0]
    flawed = dataclasses.replace(sound, launch=lambda *shapes: dataclasses.replace(sound.launch(*shapes), **mistake))
    with pytest.raises(AssertionError, match="AddressSanitizer: heap-buffer-overflow"):
        emulate(flawed, ALL_CASES[name].arrays)


@pytest.mark.emulated
def test_the_emulation_counts_sectors():
    x = noise(1, 16, 16, 8)
    variant = kernel_for(GeM(), Operand.of(x)).variants[0]
    assert variant.constants["LANES"] == 32  # so each result is a store of its own
    assert count_sectors(variant, [x])[1] == (x.nbytes // 32 + 16, x.nbytes // 32 + 16, x.nbytes // 32 + 2)


def compiler_report(source, architecture, *flags):
    """The bytes of a thread's stack and of its spills, and of static shared memory, as ptxas gives them."""
    log = compile_source(source, "ProgramLog", f"-arch=sm_{architecture}", "--ptxas-options=-v", *flags)
    assert b"warning" not in log
    local = re.findall(rb"(\d+) bytes (?:stack frame|spill stores|spill loads)", log)
    assert len(local) >= 3
    return sum(map(int, local)), sum(map(int, re.findall(rb"(\d+) bytes smem", log)))


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
@pytest.mark.parametrize("name", examples(ELEMENT_TYPES[0]))
def test_no_kernel_spills_or_outgrows_shared_memory(name, dtype):
    operator, operands = examples(dtype)[name]
    for variant, architecture in itertools.product(kernel_for(operator, *operands).variants, ARCHITECTURES):
        local, shared = compiler_report(variant.source, architecture)
        assert local == 0, f"{variant} on sm_{architecture}"
        assert shared + variant.launch(*(each.bounds.max for each in operands)).shared_bytes <= SHARED_BYTES


@pytest.mark.parametrize("name", ["psroi_basic", "average_uneven"])
def test_the_largest_staged_plane_fits_in_shared_memory(name):
    channels = ALL_CASES[name].arrays[0].shape[1]
    others = [array.shape for array in ALL_CASES[name].arrays[1:]]
    variant, shape = next(
        (variant, (1, channels, 1, cells))
        for cells in range(SHARED_BYTES // 4, 0, -1)
        for variant in tuned_for(ALL_CASES[name], (1, channels, 1, cells)).variants
        if "staged" in variant.label
    )
    used = compiler_report(variant.source, 90)[1] + variant.launch(shape, *others).shared_bytes
    assert SHARED_BYTES - 1024 <= used <= SHARED_BYTES


def test_the_largest_tap_tables_fit_in_shared_memory():
    operator = MultiLevelRoiAlign(output_height=64, output_width=64, sampling_ratio=0, spatial_scales=(0.25,))
    variants = kernel_for(operator, *map(Operand.of, (noise(1, 2, 200, 200), noise(10, 5)))).variants
    assert any("tap tables" in variant.label for variant in variants)
    assert all(compiler_report(variant.source, 90)[1] <= SHARED_BYTES for variant in variants)


def test_a_spill_is_noticed():
    source = ALL_CASES["align_half"].kernel.variants[-1].source
    starved = source.replace("#include", "#define __launch_bounds__(...) __maxnreg__(24)\n#include", 1)
    assert compiler_report(starved, 90, "-w")[0] > 0


@pytest.mark.parametrize("name", ["gem_learned_p", "gem_half_p_input", "average_to_one", "bilinear"])
def test_loads_are_16_bytes_wide(name):
    for variant in ALL_CASES[name].kernel.variants:
        if name != "bilinear" or variant.formats[0] != "LINEAR":
            assert b"ld.global.nc.v4" in compile_ptx(variant), variant


def test_the_ptx_is_for_the_oldest_driver_whatever_the_compiler():
    assert re.findall(rb"\.version (\S+)", compile_ptx(ALL_CASES["gem_defaults"].kernel.variants[0])) == [b"9.0"]


def test_the_sample_of_cases_uses_every_source():
    used = {file for name in SAMPLE for variant in ALL_CASES[name].kernel.variants for file in variant.files}
    used |= {
        file for path in SOURCES.glob("*.cu*") for file in re.findall(r'#include ["<](\S+\.cuh)', path.read_text())
    }
    assert used == {path.name for path in SOURCES.glob("*.cu*")}


def test_half_powers_are_rescaled_unless_they_fit_in_float32():
    def rescaled(**attributes):
        return (
            kernel_for(GeM(**attributes), Operand.of(noise(1, 1, 4, dtype=np.float16)))
            .variants[0]
            .constants["RESCALED"]
        )

    assert not rescaled(p=3.0) and not rescaled(p=6.0)
    assert rescaled(p=6.5) and rescaled(p=4.0, eps=1e-12) and rescaled(p=0.5, eps=1e-40)
