"""Small models of each kind that OpenAI's routes tell apart."""

from pathlib import Path

from tests.support.backends import write_model

DECOUPLED = "model_transaction_policy { decoupled: true }"


def tensors(section, optional=False, **kinds):
    """Return the config.pbtxt text of inputs or outputs.

    Each keyword is a tensor's name. Its value is a datatype, for one element, or a datatype and
    dims.
    """
    lines = []
    for name, kind in kinds.items():
        datatype, dims = (kind, [1]) if isinstance(kind, str) else kind
        ending = "optional: true }" if optional else "}"
        lines.append(
            f'{section} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {ending}'
        )
    return "\n".join([*lines, ""])


def ensemble(model, inputs, outputs):
    maps = [
        f'{kind}_map {{ key: "{inner}" value: "{outer}" }}'
        for kind, (inner, outer) in (("input", inputs), ("output", outputs))
    ]
    step = f'model_name: "{model}" model_version: -1 {" ".join(maps)}'
    return f'platform: "ensemble" ensemble_scheduling {{ step {{ {step} }} }}\n'


PYTHON_MODELS = {
    "speaker": tensors("input", text_input="STRING")
    + tensors("input", optional=True, openai_request="STRING")
    + tensors("output", text_output="STRING", openai_response="STRING")
    + DECOUPLED,
    "writer": tensors("input", text_input="STRING")
    + tensors("input", True, sampling_parameters="STRING", stop_words=("STRING", [-1]))
    + tensors("input", True, stream="BOOL", exclude_input_in_output="BOOL", top_p="FP32")
    + tensors("output", text_output="STRING", finish_reason="STRING")
    + tensors("output", num_input_tokens="UINT32", num_output_tokens="UINT32")
    + DECOUPLED,
    "measurer": "max_batch_size: 4\n"
    + tensors("input", text="STRING")
    + tensors("output", vector=("FP16", [3]), num_input_tokens="INT32"),
}
OTHER_MODELS = {
    "identity": 'backend: "identity" max_batch_size: 2\n'
    + tensors("input", INPUT0="STRING")
    + tensors("output", OUTPUT0="STRING"),
    "parrot": ensemble("identity", ("INPUT0", "text_input"), ("OUTPUT0", "text_output"))
    + "max_batch_size: 2\n"
    + tensors("input", text_input="STRING")
    + tensors("output", text_output="STRING"),
    "unbatched": ensemble("measurer", ("text", "sentence"), ("vector", "result"))
    + tensors("input", sentence="STRING")
    + tensors("output", result=("FP16", [3])),
}


def populate(root):
    for name, config in PYTHON_MODELS.items():
        source = (Path(__file__).parent / f"models/{name}.py").read_text()
        write_model(root / name, f'backend: "python"\n{config}', {"1/model.py": source})
    for name, config in OTHER_MODELS.items():
        write_model(root / name, config, {"1/.keep": ""})
