"""The scheduler's core: the logging settings, and what its own records are about."""

from shoal.ipc.messages.commands import ChangeLogging
from shoal.ipc.messages.inference import RequestDetails
from shoal.ipc.messages.workers import LoggingChanged
from shoal.log.records import Subject
from shoal.log.settings import LogChange, LogSettings
from shoal.scheduler.core import events
from tests.support.core.rig import Rig
from tests.support.core.sources import source


def test_a_change_is_answered_once_the_frontends_have_it():
    rig = Rig(source())
    rig.holding.add("catalogs")
    assert rig.ask(ChangeLogging(LogChange(log_info=False))) is None
    assert rig.catalog.logging == LogChange(log_info=False)
    rig.see_catalog()
    assert list(rig.answers.values())[-1].logging == LogSettings(log_info=False)


def test_changes_add_up_and_reach_workers_and_later_frontends():
    rig = Rig(source())
    rig.ask(ChangeLogging(LogChange(log_info=False)))
    rig.ask(ChangeLogging(LogChange(log_verbose_level=2)))
    total = LogChange(log_info=False, log_verbose_level=2)
    (worker,) = rig.workers
    sent = rig.done(events.Send)[-1]
    assert (sent.peer, sent.frame.messages) == (worker, [LoggingChanged(total)])
    assert rig.done(events.ApplyLogging)[-1].change == total
    rig.holding.add("catalogs")
    rig.catalog = None
    rig.handle(events.FrontendJoined(-9))
    assert rig.catalog.logging == total


def test_a_crash_is_logged_with_what_was_running():
    rig = Rig(source())
    rig.send(details=RequestDetails(id="r1"))
    ((peer, worker),) = rig.workers.items()
    rig.handle(events.Exited(peer, "was killed"))
    (crash,) = [log for log in rig.done(events.WriteLog) if "was killed" in log.text]
    assert crash.subject == Subject("m", 1, worker.load.instance.name, ("r1",))
