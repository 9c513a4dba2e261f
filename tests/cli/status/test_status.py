"""What `shoal status` and `shoal top` make of the core's answers."""

import io

import msgspec
import pytest
from rich.console import Console

from shoal.cli.main import main
from shoal.cli.status.figures import status_between
from shoal.cli.status.top import RecentReplies
from shoal.cli.status.view import status_view
from shoal.config.model import BrokenModel
from shoal.errors import ShoalError
from shoal.ipc.messages.commands import GetStatus, SetDraining
from tests.support.core.gpu_rig import GpuRig, on_gpus
from tests.support.core.rig import Rig
from tests.support.core.sources import MS, SECOND, ensemble, source, step


def sample(rig):
    """A copy, as it would be after the socket."""
    answer = rig.ask(GetStatus())
    return msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=type(answer))


def status(rig):
    return status_between(sample(rig), sample(rig))


def states(rig):
    return {
        f"{one.name}/{one.version}": [one.state, *(each.state for each in one.instances)]
        for one in status(rig).models
    }


def run(rig, batch_ms, times, rows=1):
    for _ in range(times):
        rig.send(rows=rows)
        rig.wait(batch_ms * MS)
        rig.finish()


def shown(status, width=200, **options):
    console = Console(file=io.StringIO(), width=width)
    console.print(status_view(status, width, **{"recent": False} | options))
    return console.file.getvalue()


def test_rates_and_recent_figures_cover_the_period_and_the_others_all_time():
    rig = Rig(source())
    run(rig, 9, times=90)
    earlier = sample(rig)
    run(rig, 200, times=10, rows=4)
    rig.send(3)
    found = status_between(earlier, sample(rig))
    (model,) = found.models
    assert (found.period_secs, model.rate, model.row_rate, model.queue) == (2, 5, 20, 2)
    assert (model.successes, model.batch_size, model.recent_batch_size) == (100, 1.3, 4)
    assert 8 < model.p50_ms <= 10 and 150 < model.p99_ms <= 200
    assert 150 < model.recent_p50_ms <= model.recent_p99_ms <= 200
    assert (model.instances[0].row_rate, model.instances[0].device) == (20.5, "CPU")


def test_counters_that_were_reset_give_no_negative_rate():
    old, new = Rig(source()), Rig(source())
    run(old, 10, times=5)
    run(new, 1050, times=1)
    (model,) = status_between(sample(old), sample(new)).models
    assert (model.rate, model.instances[0].row_rate, model.recent_batch_size) == (1, 1, 1)


def test_a_version_is_followed_from_loading_to_unloading():
    rig = Rig(source(), holding=["loads", "exits"])
    assert (states(rig), status(rig).reasons) == ({"m/1": ["loading", "loading"]}, ["starting"])
    rig.load()
    assert (states(rig), status(rig).ready) == ({"m/1": ["ready", "idle"]}, True)
    rig.reload(source(versions={1: "second"}))
    assert states(rig) == {"m/1": ["reloading", "idle", "loading"]}
    rig.load()
    rig.exit()
    rig.reload(source(versions={2: "third"}))
    rig.load()
    assert states(rig) == {"m/1": ["unloading", "stopping"], "m/2": ["ready", "idle"]}


def test_a_sleeping_model_and_an_ensemble_are_listed_without_instances():
    rig = Rig(source(idle_unload_ns=SECOND), ensemble("e", step("m")))
    rig.wait(2 * SECOND)
    assert states(rig) == {"e/1": ["ready"], "m/1": ["asleep"]}


def test_a_quarantine_is_shown_with_its_device_and_its_reason():
    rig = GpuRig(on_gpus("m", gpus=[0]), on_gpus("n"))
    rig.fault("GPU-0", "xid79")
    assert states(rig) == {"m/1": ["quarantined"] * 2, "n/1": ["ready", "quarantined", "idle"]}
    found = status(rig)
    assert [one.device for one in found.models[1].instances] == ["GPU-0", "GPU-1"]
    assert "Not ready: model 'm' is not ready" in shown(found)
    assert shown(found).count("GPU-0 is quarantined: it had xid79") == 2


def test_a_failed_reload_is_shown_beside_what_serves_until_it_is_undone():
    rig = Rig(source())
    rig.reload(BrokenModel("m", "no such field"))
    found = status(rig)
    assert (found.ready, found.models[0].state) == (True, "ready")
    assert "m failed to load: no such field" in shown(found)
    rig.reload(source())
    assert status(rig).load_failures == []


def test_names_and_reasons_are_neither_markup_nor_escapes():
    rig = Rig(
        source("[bold]m\x1b[2J"), BrokenModel("[/x]", ":smile: \x1b]0;t\x07\x9b\nReady\u202e")
    )
    text = shown(status(rig))
    assert r"[/x] failed to load: :smile: \x1b]0;t\x07\x9b\nReady\u202e" in text
    assert r"[bold]m\x1b[2J/1" in text
    assert text.replace("\n", "").isprintable()


def test_every_figure_fits_in_eighty_columns():
    rig = Rig(source("a_model_whose_name_is_rather_long_" * 2))
    rig.send(model=next(iter(rig.models)))
    rig.wait(120 * MS)
    rig.finish()
    text = shown(status(rig), width=80)
    assert "Restarts" in text and "112ms" in text and "…" not in text


@pytest.mark.parametrize("width", range(80, 130, 7))
def test_a_narrow_terminal_breaks_no_name_or_release_and_loses_no_column(width):
    found = status(Rig(source("sentiment_roberta_tokenizer")))
    (model,) = found.models
    model.release, model.instances[0].pid = "3f1c9a27be04", 4194303
    narrow, wide = shown(found, width), shown(found)
    assert {"sentiment_roberta_tokenizer/1", "3f1c9a27be04"} < set(narrow.split())
    assert set(narrow.split()) == set(wide.split())
    assert wide.count("Model") == 1


def test_a_short_screen_keeps_the_instances_that_do_not_work():
    rig = Rig(source(instances=8))
    rig.holding.add("loads")
    rig.exit(3)
    text = shown(status(rig), max_rows=5)
    assert "m_2" in text and "m_0" not in text and "hidden" in text


def test_top_looks_back_ten_seconds_and_starts_again_after_an_error():
    rig, errors = Rig(source()), []

    def ask():
        if errors:
            raise errors.pop()
        return sample(rig)

    window, periods = RecentReplies(ask), []
    for _ in range(13):
        periods.append(window.update().period_secs)
        rig.wait(SECOND)
    assert periods == [*range(11), 10, 10]
    errors.append(ShoalError("gone"))
    assert window.update().message == "gone"
    rig.ask(SetDraining(True))
    found = window.update()
    assert (found.period_secs, found.reasons) == (0, ["draining"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status"], "no server is running"),
        (["status", "--interval-secs=nan"], "--interval-secs must be"),
        (["top", "--interval-secs=0"], "--interval-secs must be"),
        (["top", "--wait-secs=0"], "--wait-secs must be"),
        (["top", "--count=0"], "--count must be"),
    ],
)
def test_a_command_that_cannot_work_says_why(arguments, message, tmp_path, capsys):
    assert main([*arguments, f"--runtime-dir={tmp_path}"]) == 1
    assert message in capsys.readouterr().err
