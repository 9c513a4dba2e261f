"""From a model's files to a backend that is ready for traffic."""

import os
from pathlib import Path

from shoal.config.model import ModelSpec
from shoal.config.settings import Settings
from shoal.config.spec import build_spec
from shoal.ipc.messages import Load
from shoal.workers.backends import Backend, Context, find_backend
from shoal.workers.warmup import warm_up


def load_model(load: Load, settings: Settings) -> tuple[Backend, ModelSpec]:
    source = load.source
    context = Context(
        model=source.name,
        version=load.version,
        directory=Path(source.directory),
        instance=load.instance,
        cores=max(1, len(os.sched_getaffinity(0)) // len(source.instances)),
        settings=settings.backend_settings(source.backend),
    )
    config = source.config
    backend = find_backend(source.backend)(context, config)
    if not settings.disable_auto_complete_config:
        config = backend.complete(config)
    spec = build_spec(config, source.labels)
    backend.verify(spec)
    backend.initialize(spec)
    warm_up(backend, spec)
    return backend, spec
