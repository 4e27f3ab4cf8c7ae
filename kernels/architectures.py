"""Which GPU architectures to build for."""

import subprocess

ARCHITECTURES = ("sm_80", "sm_90", "sm_100", "sm_120")  # Each serves its whole major version.


def parse(text: str) -> list[str]:
    """Reads `all`, or a list such as `sm_80,sm_90`."""
    names = text.replace(",", " ").split()
    if names == ["all"]:
        return list(ARCHITECTURES)
    if not names or not set(names) <= set(ARCHITECTURES):
        raise ValueError(
            f"JAX_TOPK_ARCHS or --archs is {text!r}; give 'all' or some of "
            f"{', '.join(ARCHITECTURES)} (sm_80 also serves sm_86 and sm_89)"
        )
    return [arch for arch in ARCHITECTURES if arch in names]


def default() -> list[str]:
    """The architectures of the visible GPUs, or all if none of them is supported."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=60).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        lines = []
    visible = {f"sm_{line.partition('.')[0]}0" for line in lines}
    return [arch for arch in ARCHITECTURES if arch in visible] or list(ARCHITECTURES)
