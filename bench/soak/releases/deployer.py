"""Deploys the marked models, damages their files, and tells the oracle what should serve."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import count
from random import Random

from bench.soak.releases.commands import Commands
from bench.soak.releases.marked import FIRST_RELEASE, GROUPS, MODELS, Files, Group
from bench.soak.releases.oracle import Oracle
from bench.soak.releases.repository import Repository
from bench.soak.subject import SoakError
from bench.soak.upsets import Killer

_DAMAGE = ("overwritten", "overwritten_with_old_times", "truncated", "deleted", "link_swapped")
_CHANGES = ("deployed", "broken", "rolled_back", "rolled_out", "rollout_given_up", "shadowed")
_REMEMBERED_RELEASES = 5  # The server keeps ten for each model, so it has all of these.
_MOST_ATTEMPTS = 10  # At a command whose new workers are killed while they load.

Command = Callable[[], str | None]


class Deployer:
    """Nothing else may write to the repository, or send SIGHUP, while one of its methods runs."""

    def __init__(
        self, repository: Repository, commands: Commands, oracle: Oracle, killer: Killer
    ) -> None:
        self._repository = repository
        self._commands = commands
        self._oracle = oracle
        self._killer = killer
        self._numbers = count(FIRST_RELEASE + 1)
        # The last of each stack serves, and a rollback returns to the one before it.
        self._stacks = {group: deque([FIRST_RELEASE], _REMEMBERED_RELEASES) for group in GROUPS}
        self._kinds_left: list[str] = []

    def act(self, random: Random, may_kill: bool) -> str:
        """Every kind happens once before any happens again, so that a short run has them all."""
        if not self._kinds_left:
            self._kinds_left = [*_DAMAGE, *_CHANGES]
            random.shuffle(self._kinds_left)
        kind, group = self._kinds_left.pop(), random.choice(GROUPS)
        self._wait_for_scans()
        if kind in _DAMAGE:
            self._serve_through(self._damage(kind), may_kill)
        elif kind == "deployed":
            self._reload(group, self._write_release(group, random))
        elif kind == "broken":
            self._deploy_broken(group, random)
        elif kind == "rolled_back":
            self._roll_back(group, random)
        elif kind == "rolled_out":
            self._roll_out(group, random)
        elif kind == "rollout_given_up":
            self._give_up_rollout(group, random)
        else:
            self._shadow(group, random)
        self._oracle.wait_for_answers()
        return kind

    def restore(self, random: Random) -> None:
        """Leave no broken files and no rollback, for which the server keeps a second folder."""
        self._wait_for_scans()
        for group in GROUPS:
            self._reload(group, self._write_release(group, random))

    def _wait_for_scans(self) -> None:
        """A SIGHUP has no reply, but a later reload returns after it. Neither may change answers.

        This reload fails if the last deployment was broken.
        """
        self._commands.reload(list(MODELS))

    def _damage(self, kind: str) -> AbstractContextManager[None]:
        if kind == "truncated":
            return self._repository.truncated()
        if kind == "deleted":
            return self._repository.deleted()
        never_loaded = next(self._numbers)
        files: Files = {}
        for group in GROUPS:
            files |= group.files(never_loaded)
        if kind == "link_swapped":
            return self._repository.swapped(files)
        return self._repository.overwritten(files, keep_times=kind == "overwritten_with_old_times")

    def _serve_through(self, damage: AbstractContextManager[None], may_kill: bool) -> None:
        """The running workers must answer as before, and so must their replacements."""
        with damage:
            self._oracle.wait_for_answers()
            if may_kill:
                self._killer.kill_workers_of(MODELS)
                self._oracle.wait_for_answers()

    def _deploy_broken(self, group: Group, random: Random) -> None:
        self._write(group.broken_files(next(self._numbers), random), random)
        if self._commands.reload(group.models) is None:
            raise SoakError(f"a reload of {group.models} succeeded with a broken file")

    def _reload(self, group: Group, release: int) -> None:
        self._insist(group, release, partial(self._commands.reload, group.models))
        self._stacks[group].append(release)

    def _roll_back(self, group: Group, random: Random) -> None:
        """It names one model of a pair, which must take the other along. So does a rollout."""
        stack = self._stacks[group]
        if len(stack) == 1:
            self._reload(group, self._write_release(group, random))
        model = random.choice(group.models)
        self._insist(group, stack[-2], partial(self._commands.roll_back, model))
        stack.pop()

    def _roll_out(self, group: Group, random: Random) -> None:
        release, model = self._write_release(group, random), random.choice(group.models)
        self._insist(group, release, partial(self._commands.roll_out, model))
        self._stacks[group].append(release)

    def _give_up_rollout(self, group: Group, random: Random) -> None:
        """The files stay in the repository, and later reloads must not bring them in."""
        self._oracle.allow(group, self._write_release(group, random))
        if self._commands.roll_out_and_give_up(random.choice(group.models)) is None:
            raise SoakError(f"a rollout of {group.models} completed without enough requests")
        self._oracle.allow_only(group, self._stacks[group][-1])

    def _shadow(self, group: Group, random: Random) -> None:
        """No answer may come from the new release before the reload that follows."""
        release, model = self._write_release(group, random), random.choice(group.models)
        self._insist(group, self._stacks[group][-1], partial(self._commands.shadow, model))
        self._oracle.wait_for_answers()
        self._reload(group, release)

    def _insist(self, group: Group, release: int, command: Command) -> None:
        """Run a command that must leave `release` serving. Only a kill excuses its failure."""
        for _ in range(_MOST_ATTEMPTS):
            began_s = time.monotonic()
            self._oracle.allow(group, release)
            failure = command()
            self._oracle.allow_only(group, release if failure is None else self._stacks[group][-1])
            if failure is None:
                return
            if not self._killer.may_explain_failure(began_s):
                raise SoakError(f"a change to {group.models} failed with no kill: {failure}")
        raise SoakError(f"a change to {group.models} failed {_MOST_ATTEMPTS} times: {failure}")

    def _write_release(self, group: Group, random: Random) -> int:
        release = next(self._numbers)
        self._write(group.files(release), random)
        return release

    def _write(self, files: Files, random: Random) -> None:
        way = random.choice(("in place", "in place, with the old times", "by link"))
        if way == "by link":
            self._repository.deploy_by_link(files)
        else:
            self._repository.deploy_in_place(files, keep_times=way != "in place")
