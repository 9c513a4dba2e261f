"""Shoal's HTTP/1.1 server, as a Gunicorn worker class on uvloop and llhttp.

"Worker" is Gunicorn's word here. It means a frontend process, not a process that runs a model.

`worker` runs the event loop, and keeps the list of open connections. `acceptor` accepts new ones,
using `connection_counts` to spread them over the frontends, and `eviction` makes room for them at
the limit. Each has an `HttpConnection` (`connection`), whose `RequestReader` (`reader`) turns bytes
into requests.

A plain inference request takes the fast path: the connection submits it directly, and writes the
reply from a callback, with no task and no ASGI. `asgi_call` runs any other request through the ASGI
application.
"""
