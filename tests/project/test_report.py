"""The benchmark's tables, from its JSON."""

import re

from benchmarks import report
from benchmarks.pages import ROOT
from benchmarks.summary import BARE, OURS, PLAIN

RUN = {"card": "A card", "versions": {"jax": "0.9.2"}, "copy_bandwidth": 4e12, "seed": 7}


def tables(**sections):
    in_both = {name: [point, point] for name, point in sections.items()}  # One for each dtype.
    return report.markdown({**RUN, **in_both})


def test_a_loss_is_bold_and_reaches_the_summary():
    forward = {"jax_topk": {"summed": 10.0}, "SGLang": {"summed": 8.0}}
    text = tables(routers={"case": "A model", "forward": forward})
    assert "| SGLang | **0.80×** | **0.80×** |" in text
    assert "| A model | 10.0 / 10.0 | 8.0 / 8.0 | **0.80×** / **0.80×** |" in text


def test_the_summary_names_only_the_peers_that_ran():
    forward = {name: {"summed": 4.0} for name in ("jax_topk", "torch", "lax unstable")}
    point = {"family": "random", "shape": [4, 8, 2], "dtype": "float32", "forward": forward}
    assert "| 40 random shapes | torch, XLA | 1.00× |" in tables(shapes=point)


def test_the_hunt_prints_the_worst_call_first():
    points = [
        {"case": "fine", "times": {"jax_topk": 15.0, "plain JAX": 10.0}},
        {"case": "cliff", "times": {"jax_topk": 32.0, "plain JAX": 99.0, "no ranges": 10.0}},
    ]
    text = report.markdown({**RUN, "cliffs": points})
    assert "Of 2 calls with seed 7, 1 are over a limit" in text
    assert "| cliff | 32.0 | no ranges | 10.0 | 2.00 |\n| fine | 15.0 | plain JAX |" in text


def test_whole_jobs_and_a_search_that_no_peer_can_hold():
    job = {"case": "A job", "spans": {OURS: 10.0, PLAIN: 9.0}, "way": "a sort", "inexact": "Ties."}
    row = "| 9.0 / 9.0 | a sort / a sort | 10.0 / 10.0 | **0.90×** / **0.90×** | Ties. |"
    assert row in tables(jobs=job)
    searches = [{"case": "A", "times": {OURS: 4.0, BARE: 2.0, "flashlib": 8.0}}] * 2
    searches += [{"case": "B", "times": {OURS: 5.0}}] * 2
    text = report.markdown({**RUN, "search": searches})
    assert "| 8.0 / 8.0 | 2.00× / 2.00× |\n| B | 5.0 / 5.0 | – | – | – |" in text


def test_the_docs_leave_out_the_tables_that_only_a_maintainer_reads():
    points = [{"case": "A", "times": {"Direct": 1.0, "Exported": 2.0}}] * 2
    searches = [{"case": "A", "times": {OURS: 4.0}}] * 2
    results = {**RUN, "export": points, "plain": points, "search": searches}
    counts = [report.markdown(results, it).count("| A |") for it in (False, True)]
    assert counts == [3, 1]


def test_the_docs_have_the_tables_that_the_command_would_write():
    titles = re.findall(r"^## (.*)", (ROOT / "docs" / "results.md").read_text(), re.MULTILINE)
    assert tuple(titles) == report._IN_THE_DOCS


def test_the_points_at_which_lax_top_k_fails_still_print():
    point = {"family": "tiny", "shape": [4, 8, 2], "dtype": "float32"}
    kinds = {"normal": 5.0}
    text = tables(
        data={**point, "times": kinds, "unsorted": kinds, "lax.top_k": {}},
        **{"off-grid": {**point, "forward": {OURS: {"summed": 4.0}}}},
    )
    assert "1.00× (normal) | – |\n" in text and "| 4.0 / 4.0 | 0% / 0% | – |\n" in text


def test_magnitudes_and_integers_are_shown_over_the_floats():
    times = {"plain": 10.0, "magnitude": 11.0}
    wide = {**times, "int32": 12.0, "uint32": 13.0}
    text = report.markdown({**RUN, "orders": [{"case": "A", "times": it} for it in (times, wide)]})
    assert "| A | 10.0 / 10.0 | 1.10 / 1.10 | – / 1.20 | – / 1.30 |" in text


def test_every_peer_that_ran_counts_for_unsorted_indices():
    times = {OURS: 10.0, "CUB": 30.0, "FlashInfer sampled": 9.0}
    forward = {name: {"summed": it, "parts": []} for name, it in times.items()}
    text = tables(indexers={"family": "prefill", "shape": [4, 8, 2], "forward": forward})
    assert "| 30.0 / 30.0 | 9.0 / 9.0 | **0.90×** / **0.90×** |" in text


def test_a_sampler_of_probabilities_is_shown_with_and_without_a_softmax():
    ours = {"top-p": {"summed": 20.0}, "top-k 50": {"summed": 10.0}}
    peers = {"softmax": 7.0, "FlashInfer": 40.0, "cake_sampling": {"top-k 50": 8.0}, "topk": 5.0}
    text = tables(samplers={"rows": 64, "sample": ours, **peers})
    assert "| 64 | top-k 50 | 10.0 | 8.0 | 15.0 | 1.50× |" in text
