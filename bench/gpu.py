"""ResNet-50 through Shoal, and on the bare runtime at the same batch size."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench.bare import Contest, add_options, compare, write_config
from bench.gpu_runtimes import RUNTIMES
from bench.server import BenchmarkError, exit_status
from bench.workloads import Case, Floats, binary_request

MODEL = "resnet50"
CASES = 4


def why_no_gpu() -> str:
    if not shutil.which("nvidia-smi"):
        return "this machine has no nvidia-smi"
    done = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, timeout=60)
    return "" if done.stdout.startswith("GPU ") else "nvidia-smi lists none"


def write_repository(folder: Path, images: Floats, options: argparse.Namespace) -> Path:
    """Return the version's folder."""
    runtime, version = RUNTIMES[options.runtime], folder / "models" / MODEL / "1"
    version.mkdir(parents=True)
    runtime.write(version, images)
    group = "kind: KIND_GPU gpus: [0]" if options.device == "cuda" else "kind: KIND_CPU"
    write_config(version.parent, runtime.config, options.batch, group)
    return version


def is_close(expected: Floats, got: Floats) -> bool:
    """By logarithms, since most probabilities are tiny. A GPU multiplies in TF32."""
    return got.shape == expected.shape and np.allclose(np.log(got), np.log(expected), atol=0.1)


def make_images() -> Floats:
    """Blocks of colour. Plain noise would look the same to the model each time."""
    blocks = np.random.default_rng(0).normal(size=(CASES, 3, 7, 7)).astype(np.float32)
    return blocks.repeat(32, axis=2).repeat(32, axis=3)


def make_cases(images: Floats, expected: Floats) -> list[Case]:
    if is_close(expected[0], expected[1]):
        raise BenchmarkError("two images have the same answer, so a mix-up would not show")
    return [
        Case(*binary_request({"pixels": image}), partial(is_close, answer))
        for image, answer in zip(images[:, None], expected[:, None], strict=True)
    ]


def run(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(prefix="bench-gpu-") as folder:
        runtime, images = RUNTIMES[options.runtime], make_images()
        version = write_repository(Path(folder), images, options)
        expected = runtime.open(version, "cpu")(images)
        cases = make_cases(images, expected)
        classify = runtime.open(version, options.device)
        order = np.arange(options.batch) % CASES
        batch = images[order]
        if not is_close(expected[order], classify(batch)):
            raise BenchmarkError("the bare runtime's answers differ from the CPU's")
        title = f"ResNet-50, {options.runtime} on {options.device}"
        compare(title, Contest(version.parent, cases, partial(classify, batch)), options)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--runtime", choices=RUNTIMES, default="onnxruntime", help="pytorch needs torchvision")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default: cuda")
    add_options(parser, batch=32, seconds=10)
    options = parser.parse_args()
    if options.device == "cuda" and (reason := why_no_gpu()):
        print(f"skipped: it needs an NVIDIA GPU, and {reason}; --device cpu runs without one")
        return 0
    if not shutil.which("wrk"):
        parser.error("wrk is not installed")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # So that device 0 is Shoal's GPU 0.
    return exit_status(partial(run, options))


if __name__ == "__main__":
    sys.exit(main())
