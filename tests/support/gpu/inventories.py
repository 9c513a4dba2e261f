"""GPU inventories as plain values, and models to place on them, for tests of placement."""

import tempfile
from pathlib import Path

from shoal.config.devices import DeviceInventory, GpuDevice, GpuRules, visible_among
from shoal.config.repository.source import read_source
from tests.support.configs import parameter

SMALL, LARGE = "1g.10gb", "3g.40gb"
EXCLUSIVE = parameter("shoal.mig_exclusive", "true")


def uuid(letter):
    """Return the UUID of the MIG slice that tests call `letter`, from a to f."""
    return "MIG-" + "-".join(letter * length for length in (8, 4, 4, 4, 12))


def short(device):
    """Return the letter, or the index, by which tests know this device."""
    return device.uuid[4]


def gpu(index, capability="8.0", **traits):
    return GpuDevice(f"GPU-{index}0f", index, capability=capability, **traits)


def sliced(index, **profiles):
    """Return a GPU in MIG mode and its slices. Each keyword is a slice's letter and its profile."""
    parent = gpu(index, mig_enabled=True)
    slices = (
        GpuDevice(uuid(letter), index, capability="8.0", parent=parent.uuid, profile=profile)
        for letter, profile in profiles.items()
    )
    return [parent, *slices]


def machine(devices, problem="", **rules):
    """Return the inventory and the rules of a machine that has these devices."""
    rules = GpuRules(**{"monitored": bool(devices or problem), "min_capability": 6} | rules)
    return DeviceInventory(tuple(devices), visible_among(devices, rules.visible), problem), rules


def group(text):
    return f"instance_group {{ {text} }}\n"


def mig(text):
    return parameter("shoal.mig", text)


def scanned(config, name="m", backend="python"):
    """Return the model with this configuration, as a scan of the repository would read it."""
    with tempfile.TemporaryDirectory() as folder:
        version = Path(folder, "1")
        version.mkdir()
        for file in ("model.py", "model.onnx", "model.plan", "model.pt"):
            (version / file).touch()
        Path(folder, "config.pbtxt").write_text(f'backend: "{backend}"\n{config}')
        return read_source(name, Path(folder), shown_as=Path(name))
