"""Traces requests with OpenTelemetry. This package is imported only when that is turned on.

`inference` wraps `Inference.begin`, and asks `sampling` whether to trace each request. For a traced
one, `tracer` starts the root span and sends its context to the scheduler with the request. The
scheduler sends back the timings of each job that it ran for the request, which `spans` turns into
child spans. `export` sends them all to the collector.
"""
