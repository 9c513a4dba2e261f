"""What differs between vLLM, TensorRT-LLM and transformers.

`vllm`, `tensorrtllm` and `transformers` each implement `interface.Engine`. The constructor reads
the model's settings with `model_json`, and starts nothing, so `shoal check` can use it. At load,
`launch` turns the settings into a command line. For each request, `translate` turns the validated
fields into the body that this engine expects. `checkpoint` prepares a model's folder for
transformers.

To add an engine, write such a module, subclass `EngineBackend`, and register the subclass in
pyproject.toml. Add its name to `config.sections.platforms.ENGINES` too, or it will not load.
"""
