"""Runs the Python in the README and the docs, and follows their links."""

import re

import pytest

from benchmarks.pages import ROOT, python_of

PAGES = [
    *(ROOT / f"{it}.md" for it in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted((ROOT / "docs").glob("*.md")),
]
PRINTING = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in ("api", "mask", "nearest", "route", "sampling", "shared", "migrating")
    ),
]


@pytest.mark.parametrize("page", PRINTING)
def test_the_code_runs_and_prints_what_it_says(device, default_promotion, page, capsys):
    """A fallback on the GPU would warn, which is an error here."""
    code = python_of(ROOT / page)
    exec(code, {})
    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert promised and capsys.readouterr().out.splitlines() == promised


def test_no_other_page_has_code_that_is_not_run():
    with_code = {str(page.relative_to(ROOT)) for page in PAGES if python_of(page)}
    assert with_code == {*PRINTING, "docs/recipes.md"}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_repeats_the_summary_of_the_results():
    readme, results = ((ROOT / page).read_text() for page in ("README.md", "docs/results.md"))
    ours, theirs = (
        re.search(r"\| Job \| Measured on .*?\n\n", it, re.DOTALL)[0] for it in (readme, results)
    )
    assert ours == theirs
    peers, lead = re.search(r"40 random shapes \| (.*?) \| (.*?)×", theirs).groups()
    version = re.search(r"with (jax [\d.]+),", results)[1]
    peers = " and ".join(peers.rsplit(", ", 1))
    headline = f"{float(lead):.1f}× as fast as the fastest of {peers} ({version})"
    assert headline in " ".join(readme.split())


def test_the_readme_quotes_the_whole_jobs_and_the_worst_cliff():
    readme, results = ((ROOT / page).read_text() for page in ("README.md", "docs/results.md"))

    def rows_after(text, start):
        table = re.search(rf"{start}.*?--- \|\n(.*?)\n\n", text, re.DOTALL)[1]
        return [row.strip("| ").split(" | ") for row in table.splitlines()]

    readme = " ".join(readme.split())
    leads = {row[0]: row[4] for row in rows_after(results, "## Whole jobs")}
    quoted = {
        "a training layer has a lead of": "A training layer of 64 experts, forward and backward",
        "sampling with top-k and top-p has": "Sampling 64 requests, top-k and top-p",
        "pruning has": "Pruning half of 59 million weights",
        "768-wide vectors has": "Retrieving 100 of a million 768-wide vectors for 1024 queries",
    }
    assert all(f"{words} {leads[job]}" in readme for words, job in quoted.items())
    assert all(lead in readme for lead in leads.values() if "**" in lead), "a loss is left out"
    _, ours, beside, theirs, _ = rows_after(results, "## The cliff hunt")[0]
    count = re.search(r"Of (\d+) calls", results)[1]
    rival = "its neighbour" if beside.startswith("1%") else beside
    assert f"[{count} calls of all kinds and scales]" in readme
    assert f"the worst took {float(ours) / float(theirs):.1f}× as long as {rival}" in readme
