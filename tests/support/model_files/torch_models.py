"""PyTorch modules as the bytes of each format. torch is imported only when one is made."""

import io
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def _quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Among others, that TorchScript is deprecated.
        yield


def scripted(source, **buffers):
    """Return the bytes of a TorchScript module, given the source of its methods."""
    import torch

    with _quietly():
        module = type("Net", (torch.nn.Module,), {})()  # Methods are defined on its class.
        for name, value in buffers.items():
            module.register_buffer(name, torch.tensor(value))
        module = torch.jit.script(module)
        module.define(source)
        return module.save_to_buffer()


def eager(source, **buffers):
    """Return an ordinary `torch.nn.Module`, given the source of its methods."""
    import torch

    methods = {}
    exec(source, {"torch": torch, "Tensor": torch.Tensor}, methods)
    module = type("Net", (torch.nn.Module,), methods)()
    for name, value in buffers.items():
        module.register_buffer(name, torch.tensor(value))
    return module


def export(module, *arguments, **options):
    import torch

    with _quietly():
        return torch.export.export(module, *arguments, **options)


def saved(program):
    import torch

    with _quietly(), io.BytesIO() as stream:
        torch.export.save(program, stream)
        return stream.getvalue()


def compiled(program, **settings):
    """Return the bytes of an AOTInductor package, which takes ten seconds or more to compile.

    `settings` are options of `aot_inductor`.
    """
    import torch._inductor

    settings = {"compile_wrapper_opt_level": "O0", **settings}
    configs = {f"aot_inductor.{key}": value for key, value in settings.items()}
    with _quietly(), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(path), inductor_configs=configs | {"compile_threads": 1}
        )
        return path.read_bytes()
