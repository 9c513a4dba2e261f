"""The data inside messages: what the scheduler reports about the server, and its counters.

Unlike a message, a report is never sent by itself. Most travel in the reply to a command
(`shoal.ipc.messages.commands`), and a frontend or the command line then shows them to a user.

| Module | Describes | Shown by |
|---|---|---|
| `models`, `histograms` | Counters, instances, and the results of loads | Nearly everything |
| `overview` | The state of the server and of each version | `shoal status` |
| `history`, `rollouts` | Past releases, and rollouts | `shoal history`, `shoal rollout` |
| `devices` | GPUs | `shoal gpus`, /metrics |
| `scrapes`, `metrics` | The pages of a scrape, and models' own metrics | /metrics |
| `traces` | The timings of traced requests | OpenTelemetry spans |
| `regions` | Clients' shared memory | The shared memory API |

Take care when renaming a field or changing an enum's value. Many are keys or values in `--json`
output, or labels of metrics, and those of `history` are stored on disk.
"""
