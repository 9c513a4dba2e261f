"""For tests of tied models: an ensemble "m" with the steps "a" and "b", and an untied "c"."""

from tests.support.core.pipeline_rig import PipelineRig
from tests.support.core.sources import ensemble, source, step

CHAIN = ensemble("m", step("a", y="p"), step("b", "p"))
NEW = {2: "new"}  # The versions of an updated model.


def chain(**settings):
    return PipelineRig(CHAIN, source("a"), source("b"), source("c"), **settings)


def updates(*names, **options):
    return [source(name, NEW, **options) for name in names]


def served(rig, names="abc"):
    """Return the highest version that each of the models serves."""
    return [rig.serving(name)[-1] for name in names]


def outcomes(rig):
    """Return what the command that was answered last did to each model."""
    return {one.model: one.change for one in list(rig.answers.values())[-1].outcomes}
