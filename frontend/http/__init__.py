"""The HTTP API, in three layers.

`worker/` is the HTTP server: it owns the sockets, parses requests and writes replies. It answers a
plain inference request itself, and passes any other to the ASGI application in `app.py`. That
checks access and limits, and calls Falcon, whose routes are in `routes/`.

The application does not depend on the worker, and also runs under a stock ASGI server. TLS, the
access log, and the limits on connections and on unread replies are then left to that server.
"""
