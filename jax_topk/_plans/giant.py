"""Plans for kernels/topk/radix/giant.py, which spreads a few long rows over the whole GPU."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import SCRATCH, Arguments, Launch, Plan

_LEAST_ROW_BYTES = 1 << 20  # A tenth of it holds the ledgers, and some lists.
_LEAST_PART = 8192  # Elements per block.
_BLOCKS_PER_SM = 4
_SAMPLE_BITS = 13, 14, 15, 16  # A larger sample takes longer, and narrows the bracket.
_LIST_SHARE = 0.8  # Of the lists' capacity that the bracket should fill, since parts differ.


class Work(NamedTuple):
    """What spreading a call's rows would take."""

    launches: int
    passes: int  # Over the rows.
    most_rows: int  # That are ever spread.


def pays(target: Target, rows: int, row_bytes: int, team: int, passes: float, work: Work) -> bool:
    """Whether that work beats teams that read their rows this many times."""
    rates = target.rates
    reading = rows * row_bytes / rates["gpu_bytes_per_us"]
    by_teams = passes * max(row_bytes / (team * rates["sm_bytes_per_us"]), reading)
    by_all = work.launches * rates["launch_us"] + work.passes * reading
    return row_bytes >= _LEAST_ROW_BYTES and rows <= work.most_rows and by_all < by_teams


@dataclass(frozen=True)
class Spread:
    """How each row and its scratch are shared out."""

    problem: Problem
    target: Target
    parts: int
    lists_at: int

    @classmethod
    def of(cls, problem: Problem, target: Target, rows: int, ledger_bytes: int = 0) -> "Spread":
        """A sampler's ledger is longer than the search's own."""
        kernel = target.manifest.only("giant", problem.bits)
        resident = _BLOCKS_PER_SM * target.multiprocessors // rows
        most = min(resident, problem.n // _LEAST_PART, kernel["most_parts"])
        parts = 1 << max(most.bit_length() - 1, 0)
        return cls(problem, target, parts, max(ledger_bytes, kernel["ledger_bytes"]))

    @property
    def _entry_bytes(self) -> int:
        return 4 + self.problem.element_bytes

    @property
    def capacity(self) -> int:
        """Of each part's list, within a tenth of the row."""
        list_bytes = (self.problem.row_bytes // 10 - self.lists_at) // self.parts
        return (list_bytes // self._entry_bytes) & -8

    @property
    def scratch_bytes(self) -> int:
        return self.lists_at + self.parts * self.capacity * self._entry_bytes

    def kernel(self, step: str) -> Kernel:
        return self.target.manifest.only("giant", self.problem.bits, step=step)

    def launch(self, step: str, blocks: int, arguments: Arguments) -> Launch:
        arguments = {**arguments, "team_shift": blocks.bit_length() - 1}
        return Launch(self.kernel(step), arguments, blocks_per_row=blocks)

    def bracket(self, may_be_open: bool) -> tuple[bool, int]:
        """Whether it is open, so that the lists hold the winners too, and its sample's bits."""
        choices = list(itertools.product((True, False) if may_be_open else (False,), _SAMPLE_BITS))
        room = _LIST_SHARE * self.parts * self.capacity
        return next((it for it in choices if self._listed(*it) <= room), choices[-1])

    def search(self, ceiling: int | None = None) -> list[Launch]:
        """The launches that leave the k-th key in the ledger."""
        problem = self.problem
        is_open, bits = self.bracket(may_be_open=not problem.mask and ceiling is None)
        arguments: Arguments = {
            **problem.radix_arguments(),
            **({} if ceiling is None else {"values": 0, "indices": 0, "ks": 0}),
            "scratch": SCRATCH,
            "scratch_pitch": self.scratch_bytes,
            "lists_at": self.lists_at,
            "capacity": self.capacity,
            "ceiling": 2 ** (problem.bits - 1) - 1 if ceiling is None else ceiling,
            "sample_bits": bits,
            "lists_winners": is_open,
            "turn": 0,
        }
        turns = range(1, self.kernel("narrow")["passes"] + 1)
        return [
            self.launch("bracket", 2, arguments),
            self.launch("split", self.parts, arguments),
            *(self.launch("narrow", self.parts, {**arguments, "turn": turn}) for turn in turns),
        ]

    def _listed(self, is_open: bool, sample_bits: int) -> float:
        """About how many elements the bracket holds. An unknown k is taken for the median."""
        n = self.problem.n
        kernel = self.kernel("bracket")
        k = n // 2 if self.problem.has_ks else min(self.problem.k, n)
        step = 2 ** ((n - 1).bit_length() - sample_bits)
        reach = kernel["deviations"] * (math.sqrt(k / step * (1 - k / n)) + 1) + kernel["burst"]
        return reach * step + (k if is_open else reach * step)


def launches(problem: Problem, target: Target) -> int:
    return 3 + target.manifest.only("giant", problem.bits)["passes"]


def work(problem: Problem, target: Target, rows: int) -> Work:
    """Winners that the lists cannot hold are written in a second pass."""
    is_open, _ = Spread.of(problem, target, rows).bracket(may_be_open=True)
    passes = 1 if problem.mask or is_open else 2
    return Work(launches(problem, target), passes, target.multiprocessors)


def plan(problem: Problem, target: Target, rows: int) -> Plan:
    spread = Spread.of(problem, target, rows)
    search = spread.search()
    finish = spread.launch("finish", spread.parts, search[0].arguments)
    return Plan([*search, finish], spread.scratch_bytes)
