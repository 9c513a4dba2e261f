"""Sequences: requests that run in order on one instance, and may pass state along.

Each worker has a fixed number of *slots*. A sequence takes one from its start until its end, and
waits while none is free.

`dispatcher.SequenceDispatcher` is the queue of a generation that has `sequence_batching`. A request
takes this path:

1. It reaches `SequenceDispatcher.submit`. `flags` reads its sequence id, and whether it starts or
   ends the sequence.
2. The model's `router.SequenceRouter` finds the generation in which that sequence is open, which
   after a reload may be a replaced one. The dispatcher of that generation, the sequence's *host*,
   gets the request in `enqueue`.
3. The host's `table.SequenceTable` adds it to its `sequence.Sequence`. The
   `backlog.SequenceBacklog` counts it against the queue's limits while it waits.
4. The sequence gets a slot in one worker's `sequence.InstanceSlots`, and *offers* its requests
   there one at a time. The dispatcher forms batches from the requests on offer.
5. The state that the model returns is held for the next request, within the `state.StateBudget`.

A request must never run on state that lacks an earlier request. So when a request is refused,
cancelled or lost, its sequence is *aborted*: later requests fail until one starts it again.

`step_order.StepOrder` gives the same guarantees to a sequence that passes through an ensemble.
`old_sequences.OldSequenceRouter` keeps sequences going when a reload removes `sequence_batching`.
"""
