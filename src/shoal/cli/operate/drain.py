"""`shoal drain` and `shoal undrain`, which take a server out of a load balancer and put it back."""

import argparse
from collections.abc import Sequence

from shoal.cli.control_socket import add_common_options, ask, parse_with_settings
from shoal.ipc.messages.commands import SetDraining


def drain(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_common_options(parser, wait_s=30)
    options, settings = parse_with_settings(parser, argv)
    ask(settings, SetDraining(True), options.wait_secs)
    print("the server reports that it is not ready, and still serves what it is sent")
    return 0


def undrain(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    add_common_options(parser, wait_s=30)
    options, settings = parse_with_settings(parser, argv)
    ask(settings, SetDraining(False), options.wait_secs)
    print("the server reports its readiness again")
    return 0
