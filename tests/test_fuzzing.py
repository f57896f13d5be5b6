"""Whatever is typed or stored, the result is right or it is a TrtpoolError."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trtpool
from operator_samples import KEYS, sample_inputs, sample_model, setting_types
from trtpool.cli.shapes import format_entry, parse_shapes
from trtpool.ops.base import ALIASES, OPERATORS

NAMES = st.from_regex(r"[\w/.:\[\]-]{1,8}", fullmatch=True).filter(lambda name: not name.endswith(":"))
SHAPES = st.lists(st.integers(0, 2**31 - 1), max_size=5).map(tuple)
SPELLINGS = st.sampled_from(
    [
        lambda shape: "x".join(map(str, shape)) or "scalar",
        lambda shape: " X ".join(map(str, shape)) or "[]",
        lambda shape: str(list(shape)),
        lambda shape: str(list(shape)).replace(" ", ""),
        str,
    ]
)


@settings(max_examples=300)
@given(
    st.dictionaries(NAMES, SHAPES, min_size=1, max_size=3),
    SPELLINGS,
    st.sampled_from([",", ", ", " ", ";"]),
    st.sampled_from(["{}:{}", "'{}':{}", "{}={}", '"{}": {}']),
)
def test_shapes_are_read_as_they_were_written(shapes, spell, separator, entry):
    assert parse_shapes([separator.join(entry.format(name, spell(shape)) for name, shape in shapes.items())]) == shapes


def test_a_name_may_start_with_a_colon_after_a_space():
    assert parse_shapes(["a:scalar :0:2"]) == {"a": (), ":0": (2,)}
    assert parse_shapes(["a:0 :2"]) == {"a:0": (2,)}


@settings(max_examples=500)
@given(st.text("x:12 ,[]()X=-.'\"", max_size=12) | st.text(max_size=8))
def test_any_text_gives_shapes_that_survive_being_written_again_or_is_refused(text):
    try:
        shapes = parse_shapes([text])
    except ValueError as error:
        assert "cannot read" in str(error) or "twice" in str(error)
        return
    assert shapes
    assert parse_shapes([format_entry(name, shape) for name, shape in shapes.items()]) == shapes


INTEGERS = st.integers(-2, 9) | st.sampled_from([-(2**63), -(2**31), 2**31, 10**9, 2**63 - 1])
FLOATS = st.floats(width=32) | st.sampled_from([0.5, 1.0, 2.0])
NUMBERS = INTEGERS | FLOATS | st.lists(INTEGERS, max_size=7) | st.lists(FLOATS, min_size=1, max_size=3)
ANYTHING = NUMBERS | st.binary(max_size=3) | st.just(["a"]) | st.just(sample_model(KEYS[0]).graph)


def fitting(kind):
    if choices := [each for each in getattr(kind, "__args__", ()) if isinstance(each, str)]:
        return st.sampled_from(choices)
    small = st.integers(0, 4)
    floats = {float: FLOATS, float | None: FLOATS, tuple[float, ...]: st.lists(FLOATS, min_size=1, max_size=2)}
    return {int: small, bool: st.integers(0, 1), **floats}.get(kind, st.lists(small, min_size=2, max_size=4))


@pytest.mark.parametrize("key", KEYS, ids=lambda key: key[1])
def test_the_sample_of_each_operator_converts(key):
    (node,) = trtpool.convert(sample_model(key)).pooling
    assert key in ALIASES or type(node.operator) is OPERATORS[key]


@pytest.mark.parametrize("key", [key for key in KEYS if setting_types(key)], ids=lambda key: key[1])
@settings(max_examples=40)
@given(data=st.data())
def test_any_settings_convert_to_the_shape_of_the_reference_or_are_refused_by_name(key, data):
    types = setting_types(key)
    names = data.draw(st.lists(st.sampled_from(list(types)), min_size=1, max_size=3, unique=True))
    changes = {name: data.draw(fitting(types[name]) | (NUMBERS if key in ALIASES else ANYTHING)) for name in names}
    try:
        network = trtpool.convert(sample_model(key, **changes))
    except trtpool.TrtpoolError as error:
        assert "node 'pool'" in str(error)
        return
    assert network.outputs[0].shape == network.pooling[0].operator.reference(*sample_inputs(key).values()).shape


@pytest.mark.parametrize("key", [key for key in OPERATORS if key[0] == "trtpool"], ids=lambda key: key[1])
def test_a_misspelt_attribute_is_refused_with_the_right_spelling(key):
    name = max(setting_types(key), key=len)
    with pytest.raises(trtpool.TrtpoolError, match=f"no attribute '{name}z'. Did you mean '{name}'"):
        trtpool.convert(sample_model(key, **{f"{name}z": 1}))
