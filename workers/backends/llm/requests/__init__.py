"""Carries one request to the engine, and the engine's tokens back.

1. A request comes in one of two formats, `triton_format` or `openai_format`, whose tensors
   `tensors` declares. Each reads the inputs into the fields of an OpenAI request.
2. `validation` checks those fields against what the engine honours.
3. `relay` starts a thread for the request. On it, `engine_request` sends the fields, and yields the
   engine's chunks in a form that is the same for every engine.
4. The format turns the chunks into output tensors, and `relay` sends them on the request's stream.
"""
