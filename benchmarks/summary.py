"""The figures that are derived from the benchmark's JSON: limits, leads and efficiencies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.grid import Shape

Results = dict[str, Any]
Point = dict[str, Any]

OURS, PLAIN = "jax_topk", "The best plain JAX"
BARE = "The bare 16-bit product"  # It selects nothing, so it is no peer.
SEARCH_PEERS = ("Plain JAX at its default precision, in two stages", "flashlib")
STREAMING = ("routing", "dense", "long", "large k")  # The families that bandwidth limits.
PEERS = {
    "forward": ("lax.top_k", "lax unstable", "torch", "QuACK", "FlashInfer", "FlashInfer unsorted"),
    "backward": ("XLA", "QuACK"),
}
UNSORTED_PEERS = ("SGLang", "DeepSelect", "GVR", "CUB", "FlashInfer sampled")
_LIBRARIES = {  # Each with the names that it is timed under.
    "QuACK": ["QuACK"],
    "FlashInfer": ["FlashInfer", "FlashInfer unsorted"],
    "torch": ["torch"],
    "XLA": ["lax.top_k", "lax unstable", "XLA"],
}


def limit(results: Results, point: Point, way: str = "forward") -> float:
    size = 4 if point["dtype"] == "float32" else 2
    moved = Shape(*point["shape"]).bytes_moved(size, way == "backward")
    return moved / results["copy_bandwidth"] * 1e6


def time(point: Point, name: str, way: str = "forward") -> float | None:
    return point[way][name]["summed"] if name in point[way] else None


def lead(point: Point, way: str = "forward", peers: Sequence[str] = ()) -> float:
    """The fastest peer's time over ours."""
    times = (time(point, name, way) for name in peers or PEERS[way])
    return min(filter(None, times)) / point[way][OURS]["summed"]


def with_peers(points: Sequence[Point], peers: Sequence[str], way: str = "forward") -> list[Point]:
    """The points at which any of these ran."""
    return [point for point in points if any(name in point[way] for name in peers)]


def sampling_lead(point: Point) -> float:
    return point["FlashInfer"] / point["sample"]["top-p"]["summed"]


def efficiency(results: Results, point: Point, way: str = "forward") -> float:
    return limit(results, point, way) / point[way][OURS]["summed"]


class Job(NamedTuple):
    name: str
    cases: str
    peers: str
    leads: list[float]


def jobs(results: Results) -> list[Job]:
    """Those that were measured."""

    def leads(section: str, way: str = "forward", peers: Sequence[str] = ()) -> list[float]:
        return [lead(point, way, peers) for point in results.get(section, ())]

    def unsorted(cases: str, random: bool) -> Job:
        points = [it for it in results.get("indexers", ()) if (it["family"] == "random") == random]
        ran = [name for name in UNSORTED_PEERS if any(name in it["forward"] for it in points)]
        found = [lead(point, peers=UNSORTED_PEERS) for point in points]
        return Job("Sparse-attention indices", cases, ", ".join(ran), found)

    def ran(section: str, way: str = "forward") -> str:
        names = {name for point in results.get(section, ()) for name in point[way]}
        return ", ".join(it for it, ways in _LIBRARIES.items() if names.intersection(ways))

    sampling = [sampling_lead(point) for point in results.get("samplers", ())]
    found = [
        Job(
            "Router, forward",
            "2 models, 4 batch sizes",
            "SGLang",
            leads("routers", peers=["SGLang"]),
        ),
        Job(
            "Router, both ways",
            "2 models, 2 batch sizes",
            "our own `topk` and XLA",
            leads("steps", peers=["topk"]),
        ),
        unsorted("13 tuned shapes", random=False),
        unsorted("8 random shapes", random=True),
        Job("Top-p sampling", "3 batch sizes", "FlashInfer", sampling),
        Job("Sorted top-k", "26 tuned shapes", ran("grid"), leads("grid")),
        Job("Sorted top-k", "40 random shapes", ran("shapes"), leads("shapes")),
        Job("Its gradient", "26 tuned shapes", ran("grid", "backward"), leads("grid", "backward")),
    ]
    return [job for job in found if job.leads]
