"""The client of one fault: it sends requests, and keeps what became of each."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from time import monotonic
from typing import Any

from bench.faults.subject import Subject
from bench.faults.wire import CLOSED, HUNG, REFUSED, WRONG, Call, http_request, read_reply
from bench.server import HOST

PATIENCE_S = 6  # A request unanswered for this long has hung.
RECOVERY_LIMIT_S = 5

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Trial:
    """One fault against one fresh server: the requests made, and what was found."""

    def __init__(self, server: Subject, model: str) -> None:
        self.server = server
        self.model = model
        self.ids = itertools.count(1)
        self.idle: list[Stream] = []
        self.calls: list[Call] = []
        self.recovery = "n/a"
        self.notes: list[str] = []
        self.misses: list[str] = []

    def expect(self, met: bool, otherwise: str) -> None:
        if not met:
            self.misses.append(otherwise)

    async def connect(self) -> Stream:
        return await asyncio.open_connection(HOST, self.server.port)

    def close_idle(self) -> None:
        while self.idle:
            self.idle.pop()[1].close()

    async def exchange(self, request: bytes) -> tuple[str, bytes]:
        """Return the status (or HUNG, REFUSED, CLOSED) and the body. Never retries."""
        while self.idle and (self.idle[-1][0].at_eof() or self.idle[-1][1].is_closing()):
            self.idle.pop()[1].close()
        with ExitStack() as cleanup:
            try:
                async with asyncio.timeout(PATIENCE_S):
                    reader, writer = self.idle.pop() if self.idle else await self.connect()
                    cleanup.callback(writer.close)
                    writer.write(request)
                    status, headers, body = await read_reply(reader)
            except TimeoutError:
                return HUNG, b""
            except ConnectionRefusedError:
                return REFUSED, b""
            except (ConnectionError, EOFError):
                return CLOSED, b""
            except (ValueError, IndexError, asyncio.LimitOverrunError):
                return WRONG, b""
            if headers.get("connection") != "close":
                cleanup.pop_all()
                self.idle.append((reader, writer))
            return str(status), body

    def infer_request(self, id: int, timeout_us: int = 0) -> bytes:
        tensor = {"name": "id", "datatype": "INT64", "shape": [1, 1], "data": [id]}
        body: dict[str, Any] = {"id": str(id), "inputs": [tensor]}
        if timeout_us:
            body["parameters"] = {"timeout": timeout_us}
        return http_request("POST", f"/v2/models/{self.model}/infer", json.dumps(body).encode())

    async def infer(self, id: int | None = None, timeout_us: int = 0) -> Call:
        call = Call(id or next(self.ids), monotonic())
        self.calls.append(call)
        call.outcome, body = await self.exchange(self.infer_request(call.id, timeout_us))
        call.ended = monotonic()
        if call.outcome == "200":
            call.judge(body)
        else:
            call.error = body.decode(errors="replace")
        return call

    async def status(self, path: str) -> str:
        return (await self.exchange(http_request("GET", path)))[0]

    async def ready(self) -> bool:
        return await self.status(f"/v2/models/{self.model}/ready") == "200"

    async def reload(self) -> str:
        path = f"/v2/repository/models/{self.model}/load"
        return (await self.exchange(http_request("POST", path, b"{}")))[0]

    @asynccontextmanager
    async def load(self, clients: int = 16) -> AsyncIterator[None]:
        """Keep `clients` requests in flight, from a second before the block until its end."""
        running = True

        async def client() -> None:
            while running:
                call = await self.infer()
                if call.outcome == HUNG:
                    return
                if not call.right:
                    await asyncio.sleep(0.05)

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            await asyncio.sleep(1)
            yield
        finally:
            running = False
            await asyncio.gather(*tasks)

    def expect_failures(self, at_most: int) -> None:
        failed = sum(not call.right for call in self.calls if call.id > 0)
        self.expect(failed <= at_most, f"{failed} innocent requests were not served")

    async def expect_recovery(self, fault_time: float) -> None:
        """Recovered: a request sent after the last failure has been answered correctly."""
        settled = max([fault_time, *(call.ended for call in self.calls if not call.right)])
        answers = [call.ended for call in self.calls if call.right and call.sent >= settled]
        seconds = min(answers, default=float("inf")) - fault_time
        self.recovery = f"{seconds:.2f} s" if answers else f"not within {PATIENCE_S} s"
        self.expect(seconds <= RECOVERY_LIMIT_S, "did not recover in time")
        if not answers:
            paths = ("/v2/health/live", "/v2/health/ready", f"/v2/models/{self.model}/ready")
            live, ready, model = await asyncio.gather(*map(self.status, paths))
            self.notes.append(f"health afterwards: live {live}, ready {ready}, model ready {model}")
