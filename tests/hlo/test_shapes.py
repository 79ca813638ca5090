import pytest

from autoreorder.hlo.proto_shapes import decode_shape, encode_shape
from autoreorder.hlo.shapes import parse_shape

SIZES = {
    "f32[]": 4,
    "bf16[2,3]{1,0}": 12,
    "c128[2]{0}": 32,
    "pred[5]{0}": 5,
    "f8e4m3fn[7]{0}": 7,
    "s4[5]{0:E(4)}": 3,
    "token[]": 0,
    "f32[<=8,2]{1,0}": 64,
    "f32[?,2]{1,0}": 8,
    "f32[3,5]{1,0:T(2,4)}": 4 * 8 * 4,
    "f32[4]{0:S(5)}": 16,
    "((f32[2]{0}, s8[3]{0}), (), u32[])": 15,
}


@pytest.mark.parametrize(("text", "size"), SIZES.items())
def test_size(text, size):
    assert parse_shape(text).size_bytes == size


@pytest.mark.parametrize("text", SIZES)
def test_a_proto_keeps_the_shape(text):
    assert decode_shape(encode_shape(parse_shape(text))).text == text


def test_only_host_memory_spaces_are_on_the_host():
    assert [parse_shape(f"f32[4]{{0:S({space})}}").on_host for space in (1, 5, 6)] == [False, True, True]


def test_leaves_have_their_indices():
    leaves = parse_shape("((f32[2], /*index=1*/s8[3]), u32[])").leaves()
    assert [(index, leaf.text) for index, leaf in leaves] == [((0, 0), "f32[2]"), ((0, 1), "s8[3]"), ((1,), "u32[]")]


@pytest.mark.parametrize("text", ["", "f32", "(f32[]", "f32[])", "f32[] f32[]", "blob[2]", "f32[a]"])
def test_what_is_not_a_shape(text):
    with pytest.raises(ValueError, match=r"not a shape|unknown element type|not whole numbers"):
        parse_shape(text)
