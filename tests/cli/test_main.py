"""How `shoal` chooses a subcommand, and what it says about a wrong one."""

import signal
import subprocess
import sys

import pytest

import shoal
from shoal.cli.main import _COMMANDS, main


@pytest.fixture(autouse=True)
def _restoring_sighup():
    """The commands that start a server ignore SIGHUP."""
    previous = signal.getsignal(signal.SIGHUP)
    yield
    signal.signal(signal.SIGHUP, previous)


@pytest.fixture
def run(capsys):
    def run(*argv):
        try:
            status = main(argv)
        except SystemExit as ending:
            status = ending.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("argv", [[], ["--help"], ["-h"], ["help"]])
def test_help_lists_every_command(run, argv):
    status, output, _ = run(*argv)
    assert (status, output.splitlines()[0]) == (0, "usage: shoal COMMAND [FLAGS]")
    assert all(f"\n    {name} " in output for name in _COMMANDS)


def test_the_version_is_printed(run):
    assert run("--version") == (0, f"shoal {shoal.__version__}\n", "")


@pytest.mark.parametrize("name", _COMMANDS)
def test_each_command_has_its_own_help(run, name):
    status, output, _ = run(name, "--help")
    assert status == 0 and output.startswith(f"usage: shoal {name} ")
    assert ("--model-repository DIR" in output) == (name in ("serve", "scheduler", "frontend"))


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["stauts"], 1, "there is no command 'stauts'; did you mean `shoal status`?"),
        (["xyzzy"], 1, "see `shoal --help`"),
        (["--http-port=8000", "serve"], 1, "flags go after a command"),
        (["serve", "--model-repositry=m"], 1, "did you mean --model-repository?"),
        (["serve", "-http-port=8000"], 1, "did you mean --http-port?"),
        (["reload", "--runtime-dri=x"], 1, "did you mean --runtime-dir?"),
        (["load"], 2, "shoal load: error: the following arguments are required: MODEL"),
    ],
)
def test_a_wrong_command_line_is_explained(run, argv, status, message):
    found, _, errors = run(*argv)
    assert found == status and message in errors


def test_only_the_chosen_command_is_imported(tmp_path):
    code = """if True:
        import sys
        from shoal.cli.main import main
        main(["init", "--quiet", sys.argv[1]])
        print(*sorted(name for name in sys.modules if name.startswith("shoal.cli.")))
    """
    output = subprocess.check_output([sys.executable, "-P", "-c", code, tmp_path], text=True)
    assert output == "shoal.cli.init shoal.cli.main\n"
