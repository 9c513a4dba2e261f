"""Text files give the same text however they were saved, even when they are very short."""

import pytest

from shoal.config.files import read_text


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "labels.txt").write_bytes(data)
        return read_text(tmp_path / "labels.txt", 1024)

    return read


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize(
    "text", ["", "a", "é\n", "café", ' \n!\n"\n', "a\n€\n£\n", "GIF89a\nPNG\n"]
)
def test_a_short_file_is_not_taken_for_another_encoding(read, text, encoding):
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ("größe\n".encode() + "thé\n“ok”".encode("cp1252"), "größe\nthé\n“ok”"),
        (b"a\x81b", "a\x81b"),  # Windows-1252 has no character for this byte.
        ("\ufeffbee".encode("utf-16"), "bee"),
        ("bee".encode("utf-16") + b"\n", "bee\ufffd"),
    ],
)
def test_a_file_that_passed_through_several_tools_is_still_read(read, data, text):
    assert read(data) == text
