"""Reads models straight from a repository, where the server reads them through its store."""

from pathlib import Path

from shoal.config.model import BrokenModel
from shoal.config.repository.scan import Repository
from shoal.config.repository.source import read_source


class ReadableRepository(Repository):
    def __init__(self, roots, config_name="", auto_complete=True, backend_directory=""):
        super().__init__(roots)
        self._options = {
            "config_name": config_name,
            "auto_complete": auto_complete,
            "backend_directory": backend_directory,
        }

    def names(self):
        return list(self.contents().roots)

    def read(self, name, override=None):
        directory = self.locate(name, override)
        if isinstance(directory, BrokenModel):
            return directory
        config_json = override.config_json if override else ""
        return read_source(
            name, directory, shown_as=Path(name), config_json=config_json, **self._options
        )
