"""The installed units, under the real systemd and its checkers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shoal.cli.systemd import unit_text
from shoal.config.server.settings import Settings
from tests.support.paths import ROOT
from tests.support.server import SHOAL
from tests.system.fleet.systemd import scenario, secured

pytestmark = pytest.mark.fleet

SERVICES = ["shoal-scheduler.service", "shoal-frontend.service"]
TEST_SERVICE = """[Unit]
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
WorkingDirectory={checkout}
ExecStart="{python}" -u -m {module} {paths}
StandardOutput=truncate:/srv/log
StandardError=inherit
"""


def run(*argv):
    return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    assert run(*SHOAL, "systemd", "install", f"--root={root}").returncode == 0
    return root / "etc/systemd/system"


def test_the_units_verify_as_installed_and_as_shipped(installed):
    for folder in (installed, ROOT / "systemd"):
        units = [folder / name for name in (*SERVICES, "shoal.socket", "shoal.target")]
        verdict = run("systemd-analyze", "verify", "--recursive-errors=no", *units)
        assert (verdict.returncode, verdict.stdout) == (0, "")


@pytest.mark.parametrize("name", SERVICES)
def test_the_exposure_is_at_most_five(installed, name):
    verdict = run(
        "systemd-analyze", "security", "--offline=true", "--threshold=50", installed / name
    )
    assert verdict.returncode == 0, verdict.stdout


def test_systemd_finds_a_command_whose_path_needs_quoting(tmp_path):
    command = tmp_path / "a b 100%i $HOME é;" / "shoal"
    command.parent.mkdir()
    command.touch(0o755)
    unit = tmp_path / SERVICES[0]
    unit.write_text(unit_text(unit.name, [str(command)], Settings()))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit).returncode == 0
    command.unlink()
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit).returncode != 0


@pytest.mark.parametrize("script", [scenario, secured], ids=["plain", "secured"])
def test_each_step_of_a_script_passes_under_the_real_systemd(tmp_path, script):
    assert os.geteuid() == 0, "booting systemd in namespaces needs root"
    homes = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve().parents[1]}
    paths = sorted(path for path in {ROOT, *homes} if not path.is_relative_to("/usr"))
    (tmp_path / "units").mkdir()
    (tmp_path / "units/test.service").write_text(
        TEST_SERVICE.format(
            checkout=ROOT,
            python=sys.executable,
            module=script.__name__,
            paths=" ".join(f'"{one}"' for one in paths),
        )
    )
    boot = run(ROOT / "tests/system/fleet/systemd/boot.sh", tmp_path, *paths)
    assert (tmp_path / "log").exists(), f"systemd did not boot: {boot.stdout}"
    print(log := (tmp_path / "log").read_text(errors="replace"))
    assert boot.returncode == 0
    assert log.count("passed: ") == len(script.STEPS)
