"""The responses to a call from one model to another (business logic scripting, or BLS)."""

from collections.abc import Iterator

from shoal.workers.backends.interface import Call
from shoal.workers.pb_utils.response import InferenceResponse, from_result


class ResponseIterator(Iterator[InferenceResponse]):
    """A decoupled model's responses. As in Triton, the last may have no outputs."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def __next__(self) -> InferenceResponse:
        result = self._call.next().result()
        if result is None:
            raise StopIteration
        return from_result(result)

    def cancel(self) -> None:
        """After the responses that have already arrived comes one with the error `CANCELLED`."""
        self._call.cancel()

    def __del__(self) -> None:
        self._call.abandon()


def only_response(call: Call) -> InferenceResponse:
    result = call.next().result()
    assert result is not None
    return from_result(result)


async def awaited_response(call: Call) -> InferenceResponse:
    import asyncio  # Not above: it would cost every other worker several megabytes.

    result = await asyncio.wrap_future(call.next())
    assert result is not None
    return from_result(result)
