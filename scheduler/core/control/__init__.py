"""Carries out what operators, clients and signals ask of the server, other than inference.

`commands.CommandHandler` receives every command, passes it to the part that deals with it, and
sends the one answer. Five kinds of change to the models begin here:

| Change | Begins in |
|---|---|
| Start-up, `shoal reload` and SIGHUP | `models.ModelControl` |
| A load or an unload of one model | `repository_api.RepositoryApi` |
| What a poll has found | `polling.Poller` |
| A rollback or a rollout | `releases.ReleaseCommands` |
| Stopping the server | `shutdown.Shutdown` |

All but the last go the same way. For a reload:

1. `ModelControl.reload` puts a scan in the `scans.ScanQueue`, which has the shell read the
   repository (`shoal.scheduler.shell.releases`), one scan at a time.
2. When the result comes, `ModelControl.apply` makes an *order* (`ChangeOrder`) for each model,
   which says what it should serve. `registry.ModelRegistry` creates the `ModelLifecycle` of any
   model that is new.
3. The orders go to `OrderStaging`. The docstring of the package `core.releases` follows them from
   there.
4. Each order reports its outcome. When `gather` has them all, the command is answered.

Nothing here blocks, so each command is written as a chain of callbacks: `plan` says what to scan,
`scanned` acts on the result, and `finish` answers.

Models are *tied* if one request can pass through both, so a command that names one of them may have
to change the other too. An *override* is a configuration, or files, that a load request sent in
place of the repository's.

`request_queue` makes the loads and unloads of one model wait for each other. `logging` changes the
log settings of every process.
"""
