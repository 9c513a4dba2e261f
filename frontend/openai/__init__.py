"""Translates OpenAI's completions, chat and embeddings APIs into ordinary inference requests.

The scheduler and the workers know nothing of this protocol. For one call, the HTTP route:

1. has `fields` parse the JSON body and check the fields that OpenAI defines;
2. makes a `ModelRequests` (`model_requests`), which submits requests as any other route does;
3. reads the response from a `Completion` (`completions`) or an `Embeddings` (`embeddings`).

What a model can do follows from its tensors alone (`capabilities`). A language model's engine reads
and writes OpenAI's JSON itself, so `completions` only passes that through. For a model that has
just a text input and a text output, `plain_text` builds the JSON.

All work that grows with a request or a response is written as a job, so that a codec helper can do
it if it is large (`shoal.frontend.inference.offloader`).
"""
