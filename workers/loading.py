"""From a model's files to a backend that is initialized."""

import os
from pathlib import Path

from shoal.config.model import ModelSpec
from shoal.config.settings import Settings
from shoal.config.spec import build_spec
from shoal.ipc.messages import Load
from shoal.workers.backends import Backend, Context, backend_for
from shoal.workers.backends.interface import Host


def load_model(load: Load, settings: Settings, host: Host) -> tuple[Backend, ModelSpec]:
    source = load.source
    context = Context(
        model=source.name,
        version=load.version,
        directory=Path(source.directory),
        instance=load.instance,
        cores=max(1, len(os.sched_getaffinity(0)) // len(source.instances)),
        settings=settings.backend_settings(source.backend),
        backend_file=source.backend_file,
        host=host,
    )
    config = source.config
    backend = backend_for(source)(context, config)
    if not settings.disable_auto_complete_config:
        config = backend.complete(config)
    spec = build_spec(config, source.labels)
    backend.verify(spec)
    backend.initialize(spec)
    return backend, spec
