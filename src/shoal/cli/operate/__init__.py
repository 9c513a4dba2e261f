"""The commands that manage a running server's models, and take it in and out of service.

Each sends a command to the scheduler through `shoal.cli.control_socket`. The work is done in the
server, by `shoal.scheduler.core.control`, and goes on if the command is interrupted.

`models` has the commands that wait for one reply: `reload`, `load`, `unload` and `rollback`.
`rollout` starts a gradual change, and then polls its progress. `history` lists the releases that a
rollback can return to. These share their `--json` handling and their argument types through
`common`. `drain` changes only the readiness that the server reports.
"""
