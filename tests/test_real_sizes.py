import numpy as np
import pytest

from benchmarks.costs import count_work, measure_build
from benchmarks.real_sizes import CASES, MEAN, Case
from support import noise, text_model
from trtpool import convert


@pytest.mark.parametrize("name", CASES)
def test_builds_in_bounded_memory_and_keeps_its_precision(run, name):
    case = Case.named(name)
    assert measure_build(case.network)[1] <= 4 * case.io_bytes
    feeds = case.inputs()
    (got,) = run(case.network, feeds, build=False)
    np.testing.assert_allclose(got["y"], case.expected(feeds), rtol=0, atol=1e-6 * MEAN)


def test_work_is_counted():
    body = "rows = Gather(x, indices)  product = MatMul(rows, weights)  y = Neg(product)"
    model = text_model("(float[9,5] x) => (float[3,7] y)", body, indices=np.int32([0, 4, 4]), weights=noise(5, 7))
    work = count_work(convert(model), {"x": noise(9, 5)})[1]
    assert (work.flops, work.gathered_bytes) == (2 * 3 * 5 * 7 + 3 * 7, 3 * 5 * 4)
