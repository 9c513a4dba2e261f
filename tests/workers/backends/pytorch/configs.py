def tensors(side, *names, datatype="FP32", dims="[-1]", more=""):
    fields = f"data_type: TYPE_{datatype} dims: {dims} {more}"
    return "".join(f'{side} {{ name: "{name}" {fields} }}\n' for name in names)


def inputs(*names, **fields):
    return tensors("input", *names, **fields)


def outputs(*names, **fields):
    return tensors("output", *names, **fields)


def lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}
