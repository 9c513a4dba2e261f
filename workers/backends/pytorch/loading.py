"""Sets torch up for the process, and opens a model's file on its device."""

import logging
import re
from typing import Final

import torch

from shoal.errors import Code, ShoalError
from shoal.workers.backends.interface import Context
from shoal.workers.backends.pytorch.device import Device
from shoal.workers.backends.pytorch.files import Format, ModelFile
from shoal.workers.backends.pytorch.options import COMPILE, Options
from shoal.workers.backends.pytorch.program import Program

_log: Final = logging.getLogger(__name__)

# TorchScript puts its tracebacks before the cause, and CUDA errors have advice after theirs.
_CAUSE: Final = re.compile(r"^(?:[\w.]+\.)?\w*(?:Error|Exception): (.*)", re.MULTILINE)


def apply_options(options: Options) -> None:
    torch.set_num_threads(options.intra_op_threads)
    if torch.get_num_interop_threads() != options.inter_op_threads:
        try:
            torch.set_num_interop_threads(options.inter_op_threads)
        except RuntimeError:  # Not in a worker, which has one model.
            _log.warning("the number of inter-op threads was already set in this process")
    torch.backends.cudnn.enabled = options.cudnn
    for value, set_to in (
        (options.jit_executor, torch._C._jit_set_profiling_executor),
        (options.jit_profiling, torch._C._jit_set_profiling_mode),
        (options.tensor_fuser, torch._C._jit_set_texpr_fuser_enabled),
    ):
        if value is not None:
            set_to(value)


def load_program(
    file: ModelFile, context: Context, device: Device, options: Options, batches: bool
) -> Program:
    if options.compile_arguments is not None and file.format in (Format.SCRIPT, Format.AOTI):
        reason = "only torch.export archives and model.py can be compiled"
        _log.warning("parameter %r is ignored: %s", COMPILE, reason)
    try:
        with device.working():
            return _open(file, context, device.name, options, batches)
    except ShoalError:
        raise
    except Exception as error:
        _log.exception("PyTorch could not load the model")
        message = f"PyTorch {torch.__version__} cannot load {file.shown}: {plain_message(error)}"
        raise ShoalError(message, Code.INTERNAL) from error


def plain_message(error: Exception) -> str:
    """The cause alone. Tracebacks name the files of whoever made the model."""
    text = str(error).strip()
    if "Traceback of TorchScript" in text and (causes := _CAUSE.findall(text)):
        return str(causes[-1])
    return " ".join(text.splitlines()[: 2 if text.partition("\n")[0].endswith(":") else 1]) or (
        type(error).__name__
    )


def _open(
    file: ModelFile, context: Context, device: str | None, options: Options, batches: bool
) -> Program:
    """Each format's module is imported only for it: `torch.export` takes seconds."""
    match file.format:
        case Format.SCRIPT:
            from shoal.workers.backends.pytorch.script import Script

            return Script(file, device, options.keeps_training_mode)
        case Format.EXPORTED:
            from shoal.workers.backends.pytorch.exported import Exported

            return Exported(file, device, options)
        case Format.AOTI:
            from shoal.workers.backends.pytorch.aoti import Aoti

            return Aoti(file, device, batches)
        case Format.SOURCE:
            from shoal.workers.backends.pytorch.source import Source

            return Source(file, context, device, options)
