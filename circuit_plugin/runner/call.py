"""One piece of work, from its saved state to its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..progress import progress
from .resume import digest_of
from .team import team_for
from .worker import as_arrays

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from pathlib import Path

    from .resume import SavedStates
    from .worker import Setup, State, Work


@dataclass(frozen=True)
class Call:
    """`Experiment.run` describes the arguments."""

    label: str
    setup: Setup
    work: Work
    arguments: dict[str, Any]
    weights: str
    remote: bool

    def carry_out(
        self,
        host: Any,
        total: int,
        saved: SavedStates | None,
        receive: Callable[[Any], None] | None,
        sums: Sequence[str],
        in_step: bool,
    ) -> State:
        setups, team = [self.setup, *self.setup["others"]], None
        deciding: list[object] = [self.weights, self.label, self.arguments]
        deciding += [[each[name] for name in ("examples", "metric", "graph", "ablation", "means")] for each in setups]  # type: ignore[literal-required]
        if sums and not (receive or self.remote) and (team := team_for(lambda: digest_of(*deciding))):
            team = team if len(self.setup["examples"]) >= team.size else None
        # Each process keeps its own part of a sum. Work in step has one state, which they must all start from.
        path = saved.path(*deciding, *([team.rank, team.size] if team else [])) if saved else None
        state = saved.load(path) if saved and path else {}
        if in_step and not self.remote:
            team = team_for(lambda: digest_of(*deciding, state))
        for each in setups:
            each["team"] = team
        try:
            if not state.pop("finished", False):
                self._run(host, state, total, saved, path, receive)
            state = as_arrays(state)
            return state | {name: team.add_up(torch.tensor(state[name])).numpy() for name in sums if team}
        except BaseException:
            if team:
                team.part()
            raise

    def _run(
        self,
        host: Any,
        state: State,
        total: int,
        saved: SavedStates | None,
        path: Path | None,
        receive: Callable[[Any], None] | None,
    ) -> None:
        done = int(state.pop("done", 0))
        with progress(self.label, total, done) as show:

            def advance(amount: int) -> None:
                nonlocal done
                done += amount
                show(amount)

            for pieces in host.run(self.setup, (self.work, self.arguments), state, advance):
                for piece in pieces if receive else ():
                    receive(piece)  # type: ignore[misc]
                if saved and path:
                    saved.save(path, {**state, "done": done}, now=self.remote)
        if saved and path:
            saved.save(path, {**state, "finished": True}, now=True)
