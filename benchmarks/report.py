"""Turns the benchmark's JSON into Markdown."""

from collections.abc import Callable, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from benchmarks.cliffs import limits
from benchmarks.grid import DTYPES, INTEGERS, Shape
from benchmarks.summary import (
    OURS,
    PEERS,
    PLAIN,
    SEARCH_PEERS,
    STREAMING,
    Point,
    Results,
    efficiency,
    jobs,
    lead,
    limit,
    sampling_lead,
    time,
    with_peers,
)

_WORST_SHOWN = 15
# The tables that help a user to decide. The others repeat their figures, or serve tuning.
_IN_THE_DOCS = (
    "Summary",
    "Whole jobs",
    "Routers, forward",
    "Routers, forward plus backward",
    "Unsorted indices",
    "Sampling from 151936 float32 logits",
    "Nearest vectors",
    "The cliff hunt",
    "Sorted top-k by family",
    "Forward",
    "Forward on random shapes",
)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _micros(value: float | None) -> str:
    return "–" if value is None else f"{value:.{2 if value < 3 else 1 if value < 100 else 0}f}"


def _ratio(value: float) -> str:
    return f"**{value:.2f}×**" if round(value, 2) < 1 else f"{value:.2f}×"


def _pairs(points: Sequence[Point]) -> list[Sequence[Point]]:
    """The points of each shape, one for each dtype."""
    return [points[i : i + len(DTYPES)] for i in range(0, len(points), len(DTYPES))]


def _both(pair: Sequence[Point], show: Callable[[Point], str]) -> str:
    cells = [show(point) for point in pair]
    return "–" if set(cells) == {"–"} else " / ".join(cells)


def _times(results: Results, points: Sequence[Point], way: str) -> str:
    names = [OURS, *(name for name in PEERS[way] if any(name in p[way] for p in points))]
    columns: dict[str, Callable[[Point], str]] = {
        "Limit": lambda p: _micros(limit(results, p, way)),
        **{name: (lambda p, name=name: _micros(time(p, name, way))) for name in names},
        "Efficiency": lambda p: f"{efficiency(results, p, way=way):.0%}",
        "Lead": lambda p: _ratio(lead(p, way)) if with_peers([p], PEERS[way], way) else "–",
    }
    rows = [
        [pair[0]["family"], Shape(*pair[0]["shape"]), *(_both(pair, c) for c in columns.values())]
        for pair in _pairs(points)
    ]
    return _table(["Family", "Rows × N, k", *columns], rows)


def _summary(results: Results) -> str:
    points = results["grid"]
    families = {p["family"]: [q for q in points if q["family"] == p["family"]] for p in points}
    families["All large shapes"] = [p for p in points if p["family"] in STREAMING]
    rows = []
    for family, members in families.items():
        row = [family]
        for way, baseline in (("forward", "lax.top_k"), ("backward", "XLA")):
            leads = [lead(p, way) for p in members]
            over = [lead(p, way, [baseline]) for p in with_peers(members, [baseline], way)]
            row += [
                f"{geometric_mean(efficiency(results, p, way=way) for p in members):.1%}",
                f"{_ratio(geometric_mean(leads))} ({_ratio(min(leads))})",
                f"{geometric_mean(over):.1f}×" if over else "–",
            ]
        rows.append(row)
    header = ["Forward efficiency", "Lead (least)", "Over `lax.top_k`"]
    return _table(["Family", *header, "Backward efficiency", "Lead (least)", "Over XLA"], rows)


def _against_quack(results: Results) -> str:
    rows = []
    for way in PEERS:
        shared = [p for p in results["grid"] if p["family"] in STREAMING and "QuACK" in p[way]]
        leads = [[lead(p, way, ["QuACK"]) for p in shared if p["dtype"] == d] for d in DTYPES]
        rows.append([way, *(_ratio(geometric_mean(each)) for each in leads)])
    return _table(["Lead over QuACK on `routing` and `dense`", *DTYPES], rows)


def _launches(results: Results) -> str:
    columns: dict[str, Callable[[Point], str]] = {
        "Launches": lambda p: str(len(p["forward"][OURS]["parts"])),
        "Summed": lambda p: _micros(time(p, OURS)),
        "First start to last end": lambda p: _micros(p["forward"][OURS]["span"]),
        "The same, best peer": lambda p: _micros(
            min(it["span"] for name, it in p["forward"].items() if name != OURS)
        ),
        "Scratch (KiB)": lambda p: f"{p['scratch_bytes'] / 1024:.0f}",
    }
    several = [
        pair
        for pair in _pairs(results["grid"])
        if any(p["forward"][OURS]["parts"][1:] for p in pair)
    ]
    rows = [
        [Shape(*pair[0]["shape"]), *(_both(pair, c) for c in columns.values())] for pair in several
    ]
    return _table(["Rows × N, k", *columns], rows)


def _headline(results: Results) -> str:
    rows = [
        [*job[:3], _ratio(geometric_mean(job.leads)), _ratio(min(job.leads))]
        for job in jobs(results)
    ]
    return _table(["Job", "Measured on", "Against", "Lead", "Least lead"], rows)


def _data(results: Results) -> str:
    def worst(name: str) -> Callable[[Point], str]:
        def show(point: Point) -> str:
            kind = max(point[name], key=point[name].get)
            return f"{point[name][kind] / point[name]['normal']:.2f}× ({kind})"

        return show

    def least_lead(point: Point) -> str:
        leads = [theirs / point["times"][kind] for kind, theirs in point["lax.top_k"].items()]
        return _ratio(min(leads)) if leads else "–"

    columns: dict[str, Callable[[Point], str]] = {
        "Normal rows": lambda p: _micros(p["times"]["normal"]),
        "The costliest kind": worst("times"),
        "Unsorted, normal rows": lambda p: _micros(p["unsorted"]["normal"]),
        "Unsorted, the costliest kind": worst("unsorted"),
        "Least lead over `lax.top_k`": least_lead,
    }
    kinds = ", ".join(results["data"][0]["times"])
    return f"The kinds are: {kinds}.\n\n{_by_case(results['data'], columns)}"


def _samplers(points: Sequence[Point]) -> str:
    kinds = list(points[0]["sample"])
    rows = [
        [
            p["rows"],
            *(_micros(p["sample"][kind]["summed"]) for kind in kinds),
            *(_micros(p[peer]) for peer in ("FlashInfer", "topk")),
            _ratio(sampling_lead(p)),
        ]
        for p in points
    ]
    table = _table(["Rows", *kinds, "FlashInfer, top-p", "Bare `topk(x, 50)`", "Lead"], rows)
    return f"{table}\n\n{_against_cake(points)}"


def _against_cake(points: Sequence[Point]) -> str:
    """It takes probabilities, so on logits it needs a softmax first."""
    rows = []
    for point in points:
        for request, alone in point["cake_sampling"].items():
            ours, whole = point["sample"][request]["summed"], point["softmax"] + alone
            times = map(_micros, (ours, alone, whole))
            rows.append([point["rows"], request, *times, _ratio(whole / ours)])
    return _table(["Rows", "Request", OURS, "`cake_sampling`", "With a softmax", "Lead"], rows)


def _scaling(results: Results) -> str:
    def growth(name: str) -> Callable[[Point], str]:
        return lambda p: f"{p['runs'][name]['time'] / p['runs']['base']['time']:.1f}×"

    columns: dict[str, Callable[[Point], str]] = {
        "Time": lambda p: _micros(p["runs"]["base"]["time"]),
        "10× the rows": growth("rows"),
        "10× the length": growth("length"),
        "10× k": growth("k"),
        "Most scratch, of the input": lambda p: (
            f"{max(run['scratch_bytes'] / run['input_bytes'] for run in p['runs'].values()):.1%}"
        ),
    }
    pairs = _pairs(results["scaling"])
    rows = [
        [
            Shape(*pair[0]["shape"]),
            "yes" if pair[0]["sorted"] else "no",
            *(_both(pair, c) for c in columns.values()),
        ]
        for pair in pairs
    ]
    return _table(["Rows × N, k", "Sorted", *columns], rows)


def _by_case(points: Sequence[Point], columns: dict[str, Callable[[Point], str]]) -> str:
    rows = [
        [
            pair[0].get("case") or Shape(*pair[0]["shape"]),
            *(_both(pair, c) for c in columns.values()),
        ]
        for pair in _pairs(points)
    ]
    return _table(["Call", *columns], rows)


def _against(peer: str, points: Sequence[Point]) -> str:
    columns: dict[str, Callable[[Point], str]] = {
        OURS: lambda p: _micros(time(p, OURS)),
        peer: lambda p: _micros(time(p, peer)),
        "Lead": lambda p: _ratio(lead(p, peers=[peer])),
    }
    return _by_case(points, columns)


def _steps(results: Results) -> str:
    def parts(point: Point) -> list[float]:
        return [length for _, length in point["forward"][OURS]["parts"]]

    columns: dict[str, Callable[[Point], str]] = {
        "Launches": lambda p: str(len(parts(p))),
        "route": lambda p: _micros(time(p, OURS)),
        "Built from topk": lambda p: _micros(time(p, "topk")),
        "Lead": lambda p: _ratio(lead(p, peers=["topk"])),
        "Backward efficiency": lambda p: (
            f"{p['backward_bytes'] / results['copy_bandwidth'] * 1e6 / parts(p)[-1]:.0%}"
        ),
    }
    return _by_case(results["steps"], columns)


def _indexers(points: Sequence[Point]) -> str:
    def span(point: Point) -> str:
        ours = point["forward"][OURS]
        return _micros(ours["span"] if len(ours["parts"]) > 1 else None)

    peers = sorted({name for point in points for name in point["forward"]} - {OURS})
    columns: dict[str, Callable[[Point], str]] = {
        **{name: (lambda p, name=name: _micros(time(p, name))) for name in (OURS, *peers)},
        "Lead": lambda p: _ratio(lead(p, peers=peers)),
        "Our first start to last end, if several launches": span,
    }
    rows = [
        [pair[0]["family"], Shape(*pair[0]["shape"]), *(_both(pair, c) for c in columns.values())]
        for pair in _pairs(points)
    ]
    return _table(["Family", "Rows × N, k", *columns], rows)


def _side_by_side(points: Sequence[Point]) -> str:
    """Each way's time, and if there are two, the second over the first."""
    ways = list(points[0]["times"])
    columns: dict[str, Callable[[Point], str]] = {
        **{way: (lambda p, way=way: _micros(p["times"][way])) for way in ways}
    }
    if len(ways) == 2:
        columns["Ratio"] = lambda p: f"{p['times'][ways[1]] / p['times'][ways[0]]:.2f}"
    return _by_case(points, columns)


def _orders(points: Sequence[Point]) -> str:
    def cost(way: str) -> Callable[[Point], str]:
        return lambda p: (
            f"{p['times'][way] / p['times']['plain']:.2f}" if way in p["times"] else "–"
        )

    columns: dict[str, Callable[[Point], str]] = {
        "Floats": lambda p: _micros(p["times"]["plain"]),
        "`magnitude=True`, over that": cost("magnitude"),
        **{f"{dtype}, over that": cost(dtype) for dtype in INTEGERS},
    }
    return _by_case(points, columns)


def _whole_jobs(points: Sequence[Point]) -> str:
    columns: dict[str, Callable[[Point], str]] = {
        PLAIN: lambda p: _micros(p["spans"][PLAIN]),
        "Its selection": lambda p: p["way"],
        OURS: lambda p: _micros(p["spans"][OURS]),
        "Lead": lambda p: _ratio(p["spans"][PLAIN] / p["spans"][OURS]),
    }
    rows = [
        [pair[0]["case"], *(_both(pair, c) for c in columns.values()), pair[0]["inexact"]]
        for pair in _pairs(points)
    ]
    table = _table(["Job", *columns, "Where plain JAX is inexact"], rows)
    return (
        "Each time runs from the start of a job's first kernel to the end of its last. Plain JAX "
        f"has its default precision.\n\n{table}"
    )


def _searches(points: Sequence[Point]) -> str:
    def lead(point: Point) -> str:
        peers = [point["times"][name] for name in SEARCH_PEERS if name in point["times"]]
        return _ratio(min(peers) / point["times"][OURS]) if peers else "–"

    columns: dict[str, Callable[[Point], str]] = {
        **{way: (lambda p, way=way: _micros(p["times"].get(way))) for way in points[0]["times"]},
        "Lead": lead,
    }
    return f"A call is queries × N × d, k. Neither peer is exact.\n\n{_by_case(points, columns)}"


def _cliffs(points: Sequence[Point], seed: int) -> str:
    ranked = sorted(((*limits.worst(p["times"]), p) for p in points), key=lambda it: -it[0])
    rows = [
        [p["case"], _micros(p["times"][OURS]), beside, _micros(p["times"][beside]), f"{share:.2f}"]
        for share, beside, p in ranked[:_WORST_SHOWN]
    ]
    over = sum(share > 1 for share, *_ in ranked)
    table = _table(["Call", OURS, "Beside", "Its time", "Share of the limit"], rows)
    count = f"Of {len(points)} calls with seed {seed}, {over} are over a limit."
    return f"{count} These are the worst.\n\n{table}"


def markdown(results: Results, for_docs: bool = False) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())

    def forward(section: str) -> Callable[[], str]:
        return lambda: _times(results, results[section], "forward")

    def side_by_side(section: str) -> Callable[[], str]:
        return lambda: _side_by_side(results[section])

    sections: list[tuple[str, str, Callable[[], str]]] = [
        ("card", "Summary", lambda: _headline(results)),
        ("jobs", "Whole jobs", lambda: _whole_jobs(results["jobs"])),
        ("routers", "Routers, forward", lambda: _against("SGLang", results["routers"])),
        ("steps", "Routers, forward plus backward", lambda: _steps(results)),
        ("models", "Each model's router at 262144 tokens", side_by_side("models")),
        ("layer", "A training layer", side_by_side("layer")),
        ("indexers", "Unsorted indices", lambda: _indexers(results["indexers"])),
        ("lengths", "Unsorted indices with lengths, k = 2048", side_by_side("lengths")),
        ("giant", "Giant rows", side_by_side("giant")),
        ("masks", "Masks", side_by_side("masks")),
        ("orders", "Magnitudes and integers", lambda: _orders(results["orders"])),
        ("samplers", "Sampling from 151936 float32 logits", lambda: _samplers(results["samplers"])),
        ("logprobs", "Log-probabilities", side_by_side("logprobs")),
        ("replay", "Router replay, forward plus backward", side_by_side("replay")),
        ("search", "Nearest vectors", lambda: _searches(results["search"])),
        ("cliffs", "The cliff hunt", lambda: _cliffs(results["cliffs"], results["seed"])),
        (
            "grid",
            "Sorted top-k by family",
            lambda: f"{_summary(results)}\n\n{_against_quack(results)}",
        ),
        ("grid", "Forward", forward("grid")),
        ("grid", "Plans of several launches", lambda: _launches(results)),
        ("grid", "Backward", lambda: _times(results, results["grid"], "backward")),
        ("shapes", "Forward on random shapes", forward("shapes")),
        (
            "off-grid",
            "Forward with a large k, on tiny rows and on random short ones",
            forward("off-grid"),
        ),
        ("data", "Forward by kind of data", lambda: _data(results)),
        ("scaling", "Scaling and scratch memory", lambda: _scaling(results)),
        ("plain", "The plain JAX path", side_by_side("plain")),
        ("export", "Exports with a symbolic batch", side_by_side("export")),
    ]
    introduction = (
        "# Benchmark results\n\nWritten by `python -m benchmarks --docs`, from one run on one "
        f"{results['card']} with {versions}.\nThe copy bandwidth in that run was "
        f"{results['copy_bandwidth'] / 1e12:.2f} TB/s. Times are in µs, as {' / '.join(DTYPES)}.\n"
        "*Lead* is the fastest peer's time over ours, and losses are bold. "
        "[Performance](performance.md) has the method."
    )
    if results.get("no_clusters"):
        introduction += "\nOur calls were planned with no clusters."
    if for_docs:
        sections = [it for it in sections if it[1] in _IN_THE_DOCS]
        introduction += (
            "\nIt also [explains the tables](performance.md#reading-the-tables), and lists the "
            "further ones that the command prints."
            "\n\n![Each measured point's lead over its fastest peer, by job](leads.svg)"
        )
    parts = [f"## {title}\n\n{write()}" for key, title, write in sections if key in results]
    return "\n\n".join([introduction, *parts]) + "\n"
