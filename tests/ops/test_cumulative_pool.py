import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import assert_matches_reference, convert_for, noise, one_node, text_model

ACCUMULATORS = {"max": np.maximum.accumulate, "min": np.minimum.accumulate}


@settings(max_examples=20)
@given(st.lists(st.integers(1, 18), min_size=1, max_size=3), st.sampled_from(["max", "min"]), st.data())
def test_mmcv_cumulative_nodes_keep_the_first_of_equal_values(run, shape, mode, data):
    axis, x = data.draw(st.integers(-len(shape), len(shape) - 1)), np.round(noise(*shape) * 2)
    model = text_model(f"(float{shape} x) => (float{shape} y, int32{shape} i)", f"y, i = mmcv.cum{mode}<dim={axis}>(x)")
    (outputs,) = run(convert_for(model, {"x": x}), {"x": x}, build=False)
    prefixes = (x.take(range(end + 1), axis) for end in range(shape[axis]))
    expected_indices = np.stack([getattr(prefix, f"arg{mode}")(axis) for prefix in prefixes], axis)
    np.testing.assert_array_equal(outputs["y"], ACCUMULATORS[mode](x, axis), strict=True)
    np.testing.assert_array_equal(outputs["i"], expected_indices.astype(np.int32), strict=True)


@pytest.mark.parametrize(("mode", "axis", "step"), [(0, 2, -1), (1, 2, 1), (2, 3, -1), (3, 3, 1)])
def test_corner_pool_on_dynamic_shapes(run, mode, axis, step):
    feeds = [{"x": noise(*shape, dtype=np.float16)} for shape in ((1, 2, 1, 1), (2, 2, 4, 5), (1, 2, 17, 70))]
    network = convert_for(one_node("MMCVCornerPool", feeds[0], dynamic=True, domain="mmcv", mode=mode), *feeds)
    order = (slice(None),) * axis + (slice(None, None, step),)
    for arrays, outputs in zip(feeds, run(network, *feeds), strict=True):
        np.testing.assert_array_equal(outputs["y"], np.maximum.accumulate(arrays["x"][order], axis)[order], strict=True)


@pytest.mark.parametrize("attributes", [{"mode": "min", "reverse": 1}, {"select_last_index": 1}])
def test_indices_with_ties_and_nan_on_dynamic_shapes(run, attributes):
    feeds = [{"x": np.round(noise(3, length))} for length in (1, 16, 23)]
    feeds[2]["x"][1, [5, 9]] = np.nan
    assert_matches_reference(
        run, "CumulativePool", *feeds, domain="trtpool", outputs=("y", "indices"), axis=-1, **attributes
    )
