"""Configurations and their specs, from a few words of config.pbtxt."""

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
    with pytest.raises(ConfigError) as caught:
        spec_of(text)
    assert caught.value.hint
    return caught.value


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
