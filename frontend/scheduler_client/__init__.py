"""A frontend's side of its connection to the scheduler.

`link` connects, and reconnects if the scheduler restarts. Each connection is a `session`, which
sends requests and commands and delivers their replies. A session owns all that is valid only for
that scheduler: a copy of the `catalog`, and the shared memory arena for inputs, whose segments it
gets through `segment_calls`.

Replies go to a `ReplyReceiver`. `response_stream` is the receiver for a client that reads them at
its own pace. `comparison` is work that the scheduler asks a frontend to do during a rollout.
"""
