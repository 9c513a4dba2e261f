"""Finds the models in the model repositories, and reads each one's folder into a `ModelSource`.

`scan.Repository` lists the models, and uses `model_folders` to skip folders that are not models.
The release store and `shoal check` then give each model's folder to `source.read_source`, which
parses the configuration and consults:

- `versions`, for the version folders that are to be served;
- `runtimes`, for the Python environment or Python backend that the model brings;
- `model_files` and `data_files`, to check that the files which the configuration names exist.

A model that cannot be read becomes a `BrokenModel`, so one mistake never stops a scan. `overrides`
restricts what a configuration may say when it comes in a load request.
"""
