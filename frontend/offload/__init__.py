"""Keeps costly work on large bodies from stalling a frontend's event loop.

Work that computes, such as parsing or compressing, goes to a *codec helper*: a child process of the
frontend. Work that only copies or hashes stays on the loop, and `pacing` spreads it over turns.

A *job* (`jobs`) is a struct with a `run` method, at the top level of any module. A helper imports
that module when it is first given such a job.

    class Inflated(Struct):
        size_bytes: int

    class Inflate(HelperJob[Inflated]):
        limit_bytes: int

        def run(self, inputs: Sequence[Buffer]) -> tuple[Inflated, Sequence[Buffer]]:
            data = decompress(inputs[0], self.limit_bytes)
            return Inflated(len(data)), [data]

    queued = helpers.submit(Inflate(limit_bytes), [upload.lend()], on_done)

1. `Helpers.submit` (`pool`) queues the job, and starts a helper if none is idle.
2. `HelperProcess` (`process`) sends the job over a Unix socket. An input that lies in shared
   memory, in this frontend's arena or among a reply's outputs, goes as a descriptor. The bytes of
   any other follow on the socket.
3. The helper (`__main__`) runs the job, which gives a small result and any number of large *parts*.
4. The parts come back on the socket, as one `bytes`. With `into_block`, the frontend instead
   allocates a `PackedBlock` (`blocks`) in its arena, and the helper writes them there. If there is
   no room, they come on the socket after all, or are dropped with a `memory_error`.
5. `on_done` gets a `JobOutput`, or the error. A `ShoalError` keeps its message, its code, and the
   status or field of an `HttpError` or a `FieldError`.

`on_done` is called exactly once, even after `queued.cancel()`, and only when the helper has
answered or is known to have exited. Until then the caller must not free, move or acknowledge any
input. That is how the rules of shared memory hold: the scheduler's ledger sees only the frontend,
which answers for its helpers.

For inference, use `Offloader` in `shoal.frontend.inference.offloader`. It builds on this package to
decode a request for `Inference.begin` or to encode a reply, and it looks after their memory.
`shoal.frontend.inference.costs` says when that is needed.
"""
