"""Runs the contenders of a case in interleaved rounds, and keeps the medians."""

import cProfile
import gc
import pstats
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing import get_context
from statistics import median
from typing import TypeVar

from agensgraph_pool.testing import Server

from .network import PEOPLE

T = TypeVar("T")
Figures = Mapping[str, float]
"""What one round measured, by unit."""
Round = Callable[[], Figures]


class WrongAnswer(Exception):
    @classmethod
    def of(cls, answer: object, expected: object) -> "WrongAnswer":
        return cls(f"{answer!r:.40} in place of {expected!r:.40}")


@dataclass(frozen=True)
class Lab:
    """The throwaway server, and how to measure on it."""

    dsn: str
    own_server: Server | None
    quick: bool = False
    profile: bool = False
    people: int = PEOPLE
    """The size of the large graph."""

    @property
    def server(self) -> Server:
        assert self.own_server, "an isolated contender cannot control the server"
        return self.own_server

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full


@dataclass(frozen=True)
class Contender:
    name: str
    open: Callable[[Lab], AbstractContextManager[Round]]
    ours: bool = False
    goals: Figures = field(default_factory=dict)
    """How many times our figure a peer's should be."""


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    contenders: Sequence[Contender]
    at_most: Figures = field(default_factory=dict)
    at_least: Figures = field(default_factory=dict)
    rounds: int = 7
    isolated: bool = False
    """Whether each contender needs a process of its own."""
    prepare: Callable[[str], None] | None = None


@dataclass
class Score:
    contender: Contender
    rounds: list[Figures] = field(default_factory=list)
    fault: str = ""

    @property
    def figures(self) -> Figures:
        if self.fault:
            return {}
        return {unit: median(each[unit] for each in self.rounds) for unit in self.rounds[0]}


def run(case: Case, lab: Lab) -> list[Score]:
    if case.prepare:
        case.prepare(lab.dsn)
    scores = [Score(contender) for contender in case.contenders]
    with ExitStack() as stack:
        entered = []
        for score in scores:
            with _judged(score):
                opened = (_isolated if case.isolated else _opened)(score.contender, lab)
                entered.append((score, stack.enter_context(opened)))
        for _ in range(lab.pick(case.rounds, max(1, case.rounds // 3))):
            for score, play in entered:
                if not score.fault:
                    with _judged(score):
                        score.rounds.append(play())
            entered = entered[1:] + entered[:1]
    return scores


@contextmanager
def _judged(score: Score) -> Iterator[None]:
    try:
        yield
    except WrongAnswer as error:
        score.fault = f"wrong: {error}"
    except Exception as error:
        score.fault = f"failed: {type(error).__name__}: {' '.join(str(error).split()):.70}"
        if score.contender.ours:
            traceback.print_exc()


@contextmanager
def _opened(contender: Contender, lab: Lab) -> Iterator[Round]:
    profile = cProfile.Profile()
    with contender.open(lab) as play:
        # Otherwise a full collection, of the frameworks' modules, lands on whoever is running.
        gc.collect()
        gc.freeze()
        try:
            yield (lambda: profile.runcall(play)) if lab.profile else play
        finally:
            gc.unfreeze()
    if profile.getstats():
        print(f"Profile of {contender.name}", file=sys.stderr)
        pstats.Stats(profile, stream=sys.stderr).strip_dirs().sort_stats("tottime").print_stats(40)


@contextmanager
def _isolated(contender: Contender, lab: Lab) -> Iterator[Round]:
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        child.submit(_Child.enter, contender, replace(lab, own_server=None)).result()
        yield lambda: child.submit(_Child.play).result()
        child.submit(_Child.leave).result()


class _Child:
    """The one contender of an isolated process."""

    stack = ExitStack()
    round: Round

    @classmethod
    def enter(cls, contender: Contender, lab: Lab) -> None:
        cls.round = cls.stack.enter_context(_opened(contender, lab))

    @classmethod
    def play(cls) -> Figures:
        return cls.round()

    @classmethod
    def leave(cls) -> None:
        cls.stack.close()
