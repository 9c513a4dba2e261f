"""The monitor's readings and its probe, on the machine's own driver."""

from tests.support.gpu.monitor_rig import MonitorRig


def test_every_device_is_described_and_passes_a_probe(machine):
    with MonitorRig(machine) as rig:
        devices = {device.uuid: device for device in rig.first.devices}
        assert set(devices) == {*machine.gpus, *machine.usable}, rig.first.problem
        for uuid in machine.usable:
            device, reading = devices[uuid], rig.first.readings[uuid]
            assert device.name and float(device.capability) >= 5
            assert bool(device.profile) == (uuid not in machine.gpus)
            assert 0 <= reading.memory_used_bytes < device.memory_bytes
            assert rig.probe(uuid) == ("", True)
        for uuid in machine.gpus:
            assert 0 < rig.first.readings[uuid].temperature_celsius < 120
        assert rig.list_devices().devices == rig.first.devices
