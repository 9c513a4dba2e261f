"""The frontends: the processes that talk to clients. This package is internal.

Gunicorn forks several identical frontends, and each runs one event loop. A frontend checks
requests, puts their tensors in shared memory, and sends the scheduler only references to them. It
runs no model and queues nothing, so any frontend can be killed and replaced.

One HTTP inference request takes this path, from the socket to the scheduler:

1. `http/worker/acceptor.py` accepts the connection, and gives it an `HttpConnection`
   (`http/worker/connection.py`).
2. `RequestReader` (`http/worker/reader.py`) parses the bytes into an `HttpRequest`. A large binary
   body is received straight into shared memory, as an `Upload` (`inference/uploads.py`).
3. `HttpConnection._start` calls `Inference.infer` (`inference/service.py`). That is the fast path.
   A compressed request, like any other route, first goes through the ASGI application
   (`http/app.py`) to Falcon (`http/routes/`), whose `/infer` route makes the same call.
4. `Inference.begin` chooses the model's version from the catalog (`scheduler_client/catalog.py`),
   has the body decoded and checked (`inference/codec/request.py`), and places the inputs in shared
   memory (`inference/inputs.py`).
5. `SchedulerSession.submit` (`scheduler_client/session.py`) writes an `Infer` message to the
   scheduler's pipe. Nothing waits for the answer: the frontend returns to its event loop.

The scheduler batches the request, and a worker runs it and writes the outputs to shared memory.
Then the reply comes back:

6. `SchedulerSession._receive` reads the `Reply`, and passes it to the request's `HttpInferCall`
   (`inference/http_call.py`).
7. The call copies the outputs out of shared memory into a body (`inference/codec/reply.py`), and
   `HttpConnection._respond_with_inference` writes that to the socket.
8. The session acknowledges the outputs, so that the worker can reuse their memory.

A decoupled model gives many replies to one request. In step 6 they go to a `ResponseStream`
(`scheduler_client/response_stream.py`), and `http/routes/responses.py` sends them as events.

A request or a reply that would keep the event loop for long is first converted by a helper process
(`offload/`), through `inference/offloader.py`. It then takes the same steps.

An error at any step is a `ShoalError`, which `statuses.py` turns into an HTTP reply.

`grpc/` and `openai/` decode and encode in their own ways, and share steps 4 to 6. `management/`
and `metrics/` serve everything other than inference. `process/` starts and supervises the
frontends, and `sockets/` binds their ports. `buffers.py` limits the memory that slow clients can
take. `security/`, `client_shm/`, `tracing/` and `access_log.py` are features that flags turn on.
"""
