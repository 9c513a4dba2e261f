"""The table of a start or a reload, which goes to terminals and to the journal."""

from shoal.cli.output import print_outcomes
from shoal.ipc.reports.models import Change, Outcome


def test_a_name_or_a_reason_cannot_send_the_terminal_an_escape_code(capsys):
    print_outcomes([Outcome("a\x1b[2K\n<0>b", Change.FAILED, reason="c\x1b[2K\rd\n  | e")])
    text = capsys.readouterr().out
    assert r"'a\x1b[2K\n<0>b'" in text
    assert text.endswith("c\\x1b[2K\\rd\n  | e\n")
