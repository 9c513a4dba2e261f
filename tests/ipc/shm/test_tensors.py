"""The framing of BYTES elements."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.ipc.shm.tensors import join_bytes, read_array, split_bytes

seeded = settings(derandomize=True, database=None, deadline=None)
element_lists = st.lists(st.binary(max_size=40), max_size=12)


def test_an_element_is_its_little_endian_length_and_its_bytes():
    assert join_bytes([b"ab", b"", "é", 7]) == b"\2\0\0\0ab\0\0\0\0\2\0\0\0\xc3\xa9\1\0\0\0007"


@seeded
@given(element_lists)
def test_elements_come_back_exactly(elements):
    assert split_bytes(memoryview(join_bytes(elements)), len(elements)) == elements


@seeded
@given(element_lists.filter(bool), st.data())
def test_data_that_is_cut_short_is_refused(elements, data):
    joined = join_bytes(elements)
    with pytest.raises(ValueError, match=r"ends after|declares"):
        split_bytes(joined[: data.draw(st.integers(0, len(joined) - 1))], len(elements))


@seeded
@given(
    st.lists(st.sampled_from([0, 0, 0, 0, 1, 2, 255]), max_size=14).map(bytes), st.integers(0, 3)
)
def test_whatever_is_accepted_is_the_framing_of_its_elements(data, count):
    try:
        elements = split_bytes(data, count)
    except ValueError:
        return
    assert (len(elements), join_bytes(elements)) == (count, data)


@pytest.mark.parametrize(
    ("data", "count", "cause"),
    [
        (b"\1\0\0\0a", 2**60, f"the data ends after 1 of {2**60} elements"),
        (b"\xff\xff\xff\xffab", 1, "element 0 declares 4294967295 bytes, but 2 are left"),
        (b"\1\0\0\0abc", 1, "2 bytes are left over after 1 elements"),
    ],
)
def test_a_refusal_gives_both_sizes(data, count, cause):
    with pytest.raises(ValueError, match=cause):
        split_bytes(data, count)


@pytest.mark.parametrize(
    ("shape", "elements", "nested"),
    [
        ((2, 2), [b"a\0", b"bc", b"", b"\0"], [[b"a\0", b"bc"], [b"", b"\0"]]),
        ((2,), [b"a\0\0", b"bcd"], [b"a\0\0", b"bcd"]),
        ((), [b"ab"], b"ab"),
        ((2, 0), [], [[], []]),
    ],
)
def test_an_array_of_bytes_keeps_its_shape_and_its_trailing_zeros(shape, elements, nested):
    assert read_array(join_bytes(elements), "BYTES", shape).tolist() == nested
