"""The peers that send requests: frontends, and workers whose models call other models.

Each peer has one `client.RequestClient`, which keeps its unanswered jobs and sends it their
replies. There are two kinds:

- `frontend.FrontendClient` makes a `Job` of each `Infer` message. The frontend has already checked
  the request and named its generation, so the job goes straight to that generation.
- `model_caller.ModelCaller` makes a `Job` of each `ModelCall`. A call names only a model, so this
  client finds the generation by the routes of the calling request, and checks the call.

A reply's outputs are lent to the peer in the ledger until the peer acknowledges them. When a peer
exits, its jobs are cancelled.

The other modules keep what concerns all frontends together. `heartbeats` finds out whether they
respond and can allocate memory. `regions` and `trace_control` hold settings that a client changes
through one frontend, and that the catalog then carries to all.
"""
