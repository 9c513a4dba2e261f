"""BYTES elements: the first byte is how many are declared, and the rest is their framing."""

from shoal.config.datatypes import BYTES
from shoal.frontend.inference.codec.document import WireInput
from shoal.frontend.inference.codec.request import check_content
from shoal.ipc.shm.tensors import join_bytes, read_array, split_bytes
from tests.fuzz.models import attempt, elements_of

SEEDS = [b"\0", b"\1\0\0\0\0", b"\3\1\0\0\0a\0\0\0\0\3\0\0\0\xffb\0"]
WORDS = [b"\0\0\0\0", b"\1\0\0\0x", b"\xff\xff\xff\xff", b"\xfc\xff\xff\xff", b"\0\0\0\x80"]
FOUND = []


def check(data):
    framed, elements = memoryview(data)[1:], elements_of(data[1:])
    for count in {sum(data[:1]), len(elements or ())}:
        valid = elements is not None and len(elements) == count
        assert bool(attempt(accepts, framed, count)) == valid
        if valid:
            assert split_bytes(framed, count) == elements
            array = read_array(framed, BYTES, (1, count))
            assert array.tolist() == [elements]
            assert join_bytes(array.flat) == framed
    parts = data.split(b"\1")
    assert split_bytes(join_bytes(parts), len(parts)) == parts


def accepts(framed, count):
    check_content(WireInput("x", BYTES, (count,)), framed)
    return True
