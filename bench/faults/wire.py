"""HTTP as plain bytes, so that no library retries or hides a failure."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

from bench.server import HOST

RIGHT, WRONG, HUNG, REFUSED, CLOSED = "right", "wrong", "hung", "refused", "closed"


def http_request(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def read_reply(reader: asyncio.StreamReader) -> tuple[int, dict[str, str], bytes]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    if headers.get("transfer-encoding") == "chunked":
        while size := int(await reader.readline(), 16):
            body += (await reader.readexactly(size + 2))[:-2]
        await reader.readline()
    return int(first.split()[1]), headers, body


@dataclass
class Call:
    """One request and what became of it."""

    id: int
    sent: float
    ended: float = 0
    outcome: str = ""  # RIGHT, WRONG, HUNG, REFUSED, CLOSED, or an HTTP status other than 200.
    error: str = ""
    pid: int = 0
    version: int = 0
    executed: int = 0

    @property
    def right(self) -> bool:
        return self.outcome == RIGHT

    @property
    def seconds(self) -> float:
        return self.ended - self.sent

    def judge(self, body: bytes) -> None:
        self.outcome = WRONG
        with suppress(ValueError, LookupError, TypeError):
            reply = json.loads(body)
            answer, self.pid, self.version, self.executed = reply["outputs"][0]["data"]
            if answer == 2 * self.id + 1 and reply["id"] == str(self.id):
                self.outcome = RIGHT
