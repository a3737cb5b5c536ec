"""Processes that share out a task's pairs, under torchrun or accelerate launch.

They meet before each piece of work, and share it only if all have come with the very same work. So a script may also
give each process a task of its own, or call the library in one process alone. They talk through a group of their own,
on the host, which leaves the script's own use of torch.distributed as it is.
"""

from __future__ import annotations

import logging
import os
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from ..errors import InputError

if TYPE_CHECKING:
    from collections.abc import Callable

PATIENCE = timedelta(minutes=2)
"""How long a process waits for the others to come. From then on it works alone."""
LONGEST_WORK = timedelta(days=7)

log = logging.getLogger(__name__)


class Team:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.meetings, self.has_parted = 0, False
        self.group: Any = None

    def agrees_on(self, work: str) -> bool:
        """Whether every process has come to do the work with this digest."""
        self.meetings += 1
        meeting = dist.PrefixStore(str(self.meetings), self.store)
        if meeting.compare_set("work", "", work) != work.encode():
            meeting.compare_set("outcome", "", "different work")
        if meeting.add("come", 1) == self.size:
            meeting.compare_set("outcome", "", "together")
        try:
            meeting.wait(["outcome"], PATIENCE)
        except dist.DistStoreError:
            log.warning("The other processes have not come to the same call. This one goes on alone.")
        # The first outcome that is written holds for all, so none can think that it has company when it has not.
        outcome = meeting.compare_set("outcome", "", "parted")
        self.has_parted = outcome == b"parted"
        if outcome == b"together" and self.group is None:
            self.group = dist.ProcessGroupGloo(meeting, self.rank, self.size, LONGEST_WORK)
        return outcome == b"together"

    def add_up(self, own: Tensor) -> Tensor:
        """The sum over all processes, on the host."""
        total = own.to("cpu", copy=True)
        try:
            self.group.allreduce([total]).wait()
        except RuntimeError as error:
            raise InputError("Another process stopped during the work that they shared. See its error.") from error
        return total

    def part(self) -> None:
        """After an error. Closing the group tells those that wait for this process."""
        self.has_parted, self.group = True, None


def team_for(work: Callable[[], str]) -> Team | None:
    """The team, if there is one and all of it has come to do the work whose digest this gives."""
    team = launched_team()
    return team if team and not team.has_parted and team.agrees_on(work()) else None


def launched_team() -> Team | None:
    # Clusters set these variables for other ends too. Only torch's launcher, or a group, shows that a store listens.
    is_launched = dist.is_available() and (dist.is_torchelastic_launched() or dist.is_initialized())
    return _team() if is_launched and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_PORT" in os.environ else None


@cache
def _team() -> Team:
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), wait_for_workers=False)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Team(
        dist.PrefixStore(f"circuit_plugin {attempt}", store), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    )
