"""Model configurations and their specs, made from a fragment of config.pbtxt."""

import pytest

from shoal.config.pbtxt.defaults import with_defaults
from shoal.config.pbtxt.parse import parse_text
from shoal.config.sections.spec import build_spec
from shoal.errors import ConfigError


def config_of(text):
    return with_defaults(parse_text(f'name: "m" backend: "python" {text}'))


def spec_of(text):
    return build_spec(config_of(text), {})


def fault_of(text):
    """Return the `ConfigError` that this fragment causes, which must have a hint."""
    with pytest.raises(ConfigError) as caught:
        spec_of(text)
    assert caught.value.hint
    return caught.value


def parameter(key, value):
    """Return the config.pbtxt text of one entry in `parameters`."""
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
