"""gRPC's wire protocol, on the frontend's event loop. It knows nothing of Triton's methods.

`http2` is the only module that imports ngh2, the binding of libnghttp2, which does all of HTTP/2's
framing. `header_spaces` sets one option that the binding lacks. A `GrpcConnection` (`connection`)
gives it the bytes from the socket, and a `FrameWriter` (`writer`) writes its output, once in each
turn of the loop. `carrier` says what a call may use of its connection.

Each HTTP/2 stream is one `GrpcCall` (`call`), which the methods subclass. It gets its headers as a
`CallHead` (`head`). A request that lies in one frame is passed on at once. Any other goes through a
`MessageReader` (`reader`), which receives a large one straight into shared memory.

Memory is bounded by the frontend's `BufferBudget`, in both directions. `admission` lets only as
many large requests arrive as fit, and flow control makes the others wait. `unread` charges each
response until the client has taken it.

`port` owns all the connections. It runs their timeouts and `keepalive` pings, has `eviction` close
some at the limit, and ends them gracefully at a stop.
"""
