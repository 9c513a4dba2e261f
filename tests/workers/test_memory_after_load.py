"""A worker returns the memory that its model used only while it loaded."""

from tests.support.backends import write_model
from tests.support.server import Server

CONFIG = """backend: "python"
input { name: "x" data_type: TYPE_INT32 dims: 1 } output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
# The buffers are small enough to come from the heap, which cannot shrink past the last of them.
SOURCE = """
class TritonPythonModel:
    def initialize(self, args):
        self.last = [b"x" * (size + 60_000) for size in range(3000)][-1]

    def execute(self, requests):
        return []
"""


def test_buffers_that_were_freed_while_loading_are_not_kept(tmp_path):
    write_model(tmp_path / "m", CONFIG, {"1/model.py": SOURCE})
    with Server(tmp_path) as server:
        (worker,) = server.workers()
        assert worker.memory_info().rss < 150 << 20
