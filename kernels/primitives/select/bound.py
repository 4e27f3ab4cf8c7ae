"""Lists a little over k of a row's best elements, in one pass that a sample of the row guides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Float32, Int32

from kernels.encoding import QUAD
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import TILE, List, Stream
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.scalar import bit_length, maximum, minimum
from kernels.primitives.dsl.views import View
from kernels.primitives.select.radix import Found, Search
from kernels.primitives.select.sources import Sample

_DEVIATIONS = 4  # Of margin under the expected k-th: fewer list less, but miss more often.
_SLACK_SHIFT = 4  # More of the sample may reach the bound: one part in 2**4.
_SAMPLE_BITS = 25  # Of a float32 key: the first bins span the four octaves under the peak.
# Of the row's elements that reach the bound, one in `rank` lies above the sample's peak. From a
# rank of 2**5 that is too few to widen the bins for. Each halving of the rank doubles their span.
_RANK_BITS = 5
FACTS = {
    "deviations": _DEVIATIONS,
    "slack_shift": _SLACK_SHIFT,
    "tile": TILE,
    "capacity_step": QUAD,
}


def margin(variance: Float32) -> Float32:
    """How far a count in the sample can stray from what is expected, but for rare draws."""
    return _DEVIATIONS * (ptx.square_root(variance) + 1)


class Sampling(NamedTuple):
    shift: Int32  # The sample is one part in 2**shift of the row.
    rank: Int32  # The bound is this far down the sample.
    slack: Int32  # Or up to this much further, which saves a pass over it.

    @classmethod
    def for_k(cls, k: Int32, shift: Int32) -> "Sampling":
        expected = Float32(k) * ((127 - shift) << 23).bitcast(Float32)  # k / 2**shift
        rank = Int32(expected + margin(expected)) + 1
        return cls(shift, rank, (rank >> _SLACK_SHIFT) + 2)


class Bound(NamedTuple):
    key: Int32
    shift: Int32  # Bins of 2**shift keys suit the elements that reach it.
    ties: Int32  # If the sample has too many of this very key, how many are needed. Otherwise 0.
    crowd: Int32  # And how many it has.

    @property
    def start(self) -> tuple[Int32, Int32]:
        """For `Search.run` on the list."""
        return self.key, choose(self.ties == 0, self.shift, 0)


# From this block's count, which may be over the list's capacity: the cut, and how many elements it
# was found among.
Settle = Callable[[Int32, Bound], tuple[Found, Int32]]


def _quota(bound: Bound, sampling: Sampling, k: Int32) -> Int32:
    """How many ties of the bound each block lists, or 0 for all."""
    expected = minimum((bound.ties + sampling.slack) << sampling.shift, k)
    return choose(bound.ties == 0, Int32(0), expected)


@dataclass(frozen=True)
class Shortlist:
    """Every block of a team takes the same sample, so they agree on a bound without a word."""

    search: Search
    stream: Stream
    row: View
    length: Int32
    flip: Int32
    meeting: Meeting
    output: List
    adjust: Callable[[Bound], Bound] = lambda bound: bound

    def collect(self, k: Int32, shift: Int32, team: Team, settle: Settle) -> tuple[Found, Int32]:
        """Fills the list and lets `settle` search it, from a second sample if the first fails.

        The first sample is of cheap bursts, which mislead where neighbours are alike, as on a ramp.
        The second is of single elements.
        """
        sampling = Sampling.for_k(k, shift)
        fmt, threads = self.stream.fmt, self.stream.threads
        attempt = Var(Int32(0))
        cut = Var(Found.nothing())
        count = Var(Int32(0))
        with repeat(lambda: ~cut.value.found & (attempt.value < 2)):
            scattered = attempt.value == 1
            with when(scattered):
                team.meet()  # The others may still be reading this block's histogram.
            sample = Sample(fmt, threads, self.row, self.length, shift, self.flip, scattered)
            self.stream.start()
            bound = self.adjust(self._estimate(sample, sampling.rank, sampling.slack))
            quota = _quota(bound, sampling, k)
            listed = self.stream.collect(bound.key, self.flip, self.output, quota)
            settled, count.value = settle(listed, bound)
            # Past the quota, a later block's ties would stand in for those that were left out.
            skips_ties = (quota != 0) & (settled.low == bound.key) & (settled.need > quota)
            cut.value = settled._replace(found=settled.found & ~skips_ties)
            attempt.value = attempt.value + 1
        return cut.value, count.value

    def _estimate(self, sample: Sample, rank: Int32, slack: Int32) -> Bound:
        """The key that lies `rank` down the sample, or up to `slack` further."""
        search = self.search
        (peak,) = self.meeting.reduce(("max", sample.my_peak()))
        cut = find_in_sample(search, sample, peak, rank, slack)
        reach = maximum(_RANK_BITS - bit_length(rank), -1)
        shift = search.shift_for(bit_length(maximum(peak, cut.high) - cut.low) + reach)
        crowded = (cut.inside - cut.need > 2 * slack) & (cut.low != search.highest)
        ties = (choose(crowded, it, 0) for it in (cut.need, cut.inside))
        return Bound(cut.low, minimum(shift, search.everything[1]), *ties)


def find_in_sample(search: Search, sample: Sample, peak: Int32, rank: Int32, slack: Int32) -> Found:
    """A range that holds the key `rank` down the sample. If the sample is too small, every key."""
    near_peak = search.under(peak, _SAMPLE_BITS - search.fmt.low_bits)
    in_tail = rank < (sample.size >> 1) - (sample.size >> 3)  # The middle may lie around zero.
    start = Var([choose(in_tail, *it) for it in zip(near_peak, search.everything, strict=True)])
    every_key = Found.nothing()._replace(low=search.everything[0], high=Int32(search.highest))
    cut = Var(every_key._replace(found=sample.size <= rank))
    with repeat(lambda: ~cut.value.found):  # Twice at most. A loop keeps one copy of it.
        cut.value = search.run(sample.keys, rank, start=start.value, slack=slack)
        start.value = search.everything
    return cut.value
