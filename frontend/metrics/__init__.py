"""Builds the text of /metrics at each scrape.

A frontend counts nothing itself. The scheduler keeps the counters as plain integers, so every
frontend reports the same figures for the whole server, and they outlast any worker or frontend.

1. `scraper` asks the scheduler for the counters a page at a time (`shoal.ipc.reports.scrapes`).
2. `models`, `distributions`, `server` and `gpus` name the metrics, and add each page's values to
   an `Exposition`. `processes` adds what /proc says about the workers and the machine.
3. `text` has prometheus-client render them, in steps so short that requests are served in between.

To add a metric, define a `MetricSpec` in one of the modules of step 2, and document it in the
manual. Of the server's processes, only frontends import this package and prometheus-client.
"""
