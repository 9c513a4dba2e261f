"""Triton's flags that are not settings of Shoal: which are passed over, and which refused.

A flag is passed over, with a notice, if only speed or observability depends on it. It is refused
if neglecting it would weaken access control or change results.
"""

from dataclasses import dataclass

from shoal.config.server.options import BOOLEAN, PORT, TEXT, Kind, integer, size


@dataclass(frozen=True)
class Unsupported:
    """Flags that Shoal does not act on, for one reason. Their values are still checked."""

    reason: str
    kinds: dict[str, Kind]
    refused: bool = False
    """Whether the flags stop the server from starting, unless they are set to false."""
    one_notice: bool = False
    """Whether the flags share a notice."""


_COUNT = integer()

# Keys of `--backend-config=python,...` that tune the processes and memory of Triton's own backend.
PYTHON_STUB_KEYS = (
    "shm-default-byte-size",
    "shm-growth-byte-size",
    "shm-region-prefix-name",
    "shm_message_queue_size",
    "stub-timeout-seconds",
    "thread-pool-size",
)

UNSUPPORTED = (
    Unsupported(
        "Shoal has one namespace for all repositories; give the models distinct names, "
        "then remove this setting",
        {"model-namespacing": BOOLEAN},
        refused=True,
    ),
    Unsupported(
        "Shoal has no SageMaker or Vertex AI endpoint; point clients at the HTTP API, "
        "then remove this setting",
        {"allow-sagemaker": BOOLEAN, "allow-vertex-ai": BOOLEAN},
        refused=True,
    ),
    Unsupported(
        "gRPC is handled by processes, whose number `--frontends` sets, and keeps no pools",
        {
            "grpc-infer-thread-count": _COUNT,
            "grpc-infer-allocation-pool-size": _COUNT,
            "grpc-max-response-pool-size": _COUNT,
        },
        one_notice=True,
    ),
    Unsupported(
        "HTTP is handled by processes, whose number `--frontends` sets",
        {"http-thread-count": _COUNT},
    ),
    Unsupported(
        "tensors travel in shared memory, whose size `--shm-budget` sets",
        {
            "pinned-memory-pool-byte-size": size(),
            "cuda-memory-pool-byte-size": TEXT,
            "cuda-virtual-address-size": TEXT,
            "buffer-manager-thread-count": _COUNT,
        },
    ),
    Unsupported(
        "each worker is a process that manages its own GPU memory",
        {"enable-peer-access": BOOLEAN, "model-load-gpu-limit": TEXT},
    ),
    Unsupported("Shoal has no setting for retrying a load", {"model-load-retry-count": _COUNT}),
    Unsupported("Shoal runs no repository agents", {"repoagent-directory": TEXT}),
    Unsupported("the response cache is built in, and loads no library", {"cache-directory": TEXT}),
    Unsupported(
        "Shoal has no SageMaker or Vertex AI endpoint",
        {
            "sagemaker-port": PORT,
            "sagemaker-safe-port-range": TEXT,
            "sagemaker-thread-count": _COUNT,
            "vertex-ai-port": PORT,
            "vertex-ai-thread-count": _COUNT,
            "vertex-ai-default-model": TEXT,
        },
    ),
)
