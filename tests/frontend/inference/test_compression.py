"""gzip and deflate."""

import gzip
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.errors import ShoalError
from shoal.frontend.inference.codec.compression import choose_encoding, compress, decompress
from shoal.frontend.statuses import HttpError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
packers = st.sampled_from([gzip.compress, zlib.compress])


@seeded
@given(st.binary())
def test_replies_are_in_the_standard_formats(data):
    assert gzip.decompress(compress(data, "gzip")) == data
    assert zlib.decompress(compress(data, "deflate")) == data


@seeded
@given(st.lists(st.binary(min_size=1), min_size=1, max_size=3), packers)
def test_all_members_together_may_fill_the_limit_and_no_more(members, pack):
    packed, whole = b"".join(map(pack, members)), b"".join(members)
    assert decompress(packed, len(whole)) == whole
    with pytest.raises(HttpError, match=f"decompresses to more than {len(whole) - 1} bytes"):
        decompress(packed, len(whole) - 1)


@seeded
@given(st.binary(), packers, st.data())
def test_a_body_that_is_cut_short_or_has_a_wrong_end_is_refused(content, pack, data):
    packed = pack(content)
    cut = packed[: data.draw(st.integers(0, len(packed) - 1))]
    for damaged in (cut, packed[:-1] + bytes([packed[-1] ^ 1]), packed + b"junk"):
        with pytest.raises(ShoalError, match="cannot be decompressed"):
            decompress(damaged, 1 << 20)


def test_endless_empty_members_are_refused():
    with pytest.raises(ShoalError, match="more than 64 members"):
        decompress(gzip.compress(b"") * 65, 1)


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [
        ("", None),
        ("br, zstd", None),
        ("GZIP", "gzip"),
        ("deflate, gzip", "deflate"),
        ("deflate;q=0.5, gzip ; q=0.8", "gzip"),
        ("gzip;q=0", None),
        ("gzip;q=0.5, identity", None),
        ("gzip;q=high, deflate", "deflate"),
    ],
)
def test_the_clients_favourite_encoding_is_chosen(accepted, chosen):
    assert choose_encoding(accepted) == chosen
