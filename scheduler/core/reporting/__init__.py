"""Describes the server to operators and to other programs.

The request path only adds to plain counters. The parts here read those counters, and the state of
the models, when they are asked or on a timer. None of them changes how a request is served.

| Asked by | Answered by |
|---|---|
| `shoal status`, the statistics API and systemd | `overview.StatusReporter` |
| A frontend that serves `/metrics` | `scrapes.ScrapeReporter` |
| HAProxy's agent check | `agent_check.AgentCheck` |

The first two return structs, which the command line or the frontend turns into text. Both use
`instances.describe_instances`. The core knows no process ids, so they have the shell fill those in
(`FillInPids`) before the answer is sent.
"""
