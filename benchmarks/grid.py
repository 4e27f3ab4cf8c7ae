"""The shapes that are measured."""

import math
import random
from typing import Any, NamedTuple

DTYPES = ("bfloat16", "float32")
INTEGERS = ("int32", "uint32")
ELEMENTS = 2**26  # Several times a Hopper GPU's L2 cache in either dtype.


class Shape(NamedTuple):
    rows: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.rows} × {self.n}, {self.k}"

    def bytes_moved(self, size: int, backward: bool = False) -> int:
        """Each input and output once. The backward also reads the softmax's weights."""
        return self.rows * (self.n * size + self.k * (4 + size * (2 if backward else 1)))


def _filled(*sizes: tuple[int, int]) -> list[Shape]:
    return [Shape(ELEMENTS // n, n, k) for n, k in sizes]


FAMILIES = {
    "routing": _filled((8, 2), (64, 8), (128, 4), (128, 8), (256, 8), (384, 8), (512, 10)),
    "dense": _filled(
        (64, 16), (128, 32), (256, 16), (512, 32), (1024, 32), (4096, 32), (4096, 64), (4096, 128)
    ),
    "small": [Shape(16384, 256, 8), Shape(128, 256, 8)],
    "long": _filled((262144, 64), (1048576, 100), (32768, 64)),
    "large k": _filled((32768, 256), (65536, 2048)),
    "decode": [
        Shape(1, 131072, 50),
        Shape(64, 151936, 50),
        Shape(1, 1048576, 100),
        Shape(32, 131072, 2048),
    ],
}
SHAPES = [shape for shapes in FAMILIES.values() for shape in shapes]

# Besides the grid, every kind of data is run on these, sorted and unsorted.
LARGE_K = [
    *_filled((512, 512), (2048, 512), (2048, 1024), (4096, 4096), (1000, 200), (16384, 2048)),
    Shape(8, 131072, 2048),
    Shape(1024, 65536, 4096),
]

# Each is also run with ten times the rows, the length and k, sorted and unsorted.
SCALING = [
    Shape(1, 2**20, 100),
    Shape(64, 131072, 2048),
    Shape(512, 32768, 64),
    Shape(8, 2**22, 4096),
]


def random_shapes(count: int = 40, seed: int = 0, longest: int = 2**20) -> list[Shape]:
    """N is log-uniform from 8 to `longest`, and k from 1 to min(N, 512)."""
    rng = random.Random(seed)
    lengths = [round(2 ** rng.uniform(3, math.log2(longest))) for _ in range(count)]
    return _filled(*((n, round(2 ** rng.uniform(0, math.log2(min(n, 512))))) for n in lengths))


OFF_GRID = {
    "sorted k=2048": _filled((4096, 2048), (8192, 2048), (16384, 2048), (65536, 2048)),
    "tiny": _filled((1, 1), (2, 1), (3, 3), (5, 2), (7, 4)),
    "random short": sorted(random_shapes(seed=2028, longest=4096), reverse=True),
}


def indexer_shapes(count: int = 8, seed: int = 0) -> list[Shape]:
    """Rows are log-uniform up to 8192, and N from 8192 to 262144, in multiples of 256.

    The peers need such aligned rows.
    """
    rng = random.Random(seed)
    return [
        Shape(
            round(2 ** rng.uniform(0, 13)),
            256 * round(2 ** rng.uniform(5, 10)),
            rng.choice((512, 1024, 2048)),
        )
        for _ in range(count)
    ]


INDEXERS = {
    "prefill": [
        Shape(1024, 65536, 2048),
        Shape(4096, 16384, 2048),
        Shape(4096, 32768, 512),
        Shape(2048, 32768, 256),
        Shape(256, 262144, 64),
        Shape(6000, 10240, 1024),
    ],
    "decode": [
        Shape(32, 131072, 2048),
        Shape(64, 151936, 50),
        Shape(1, 131072, 50),
        Shape(1, 131072, 2048),
        Shape(1, 1048576, 2048),
    ],
    "huge k": [Shape(1024, 65536, 8192), Shape(16, 1048576, 32768)],
    "random": indexer_shapes(),
}

VOCABULARY = 151936
SAMPLED_ROWS = 1, 64, 256
CAPPED = {"with top-k": 100, "top-k 50": 50}  # The sampler's requests with a top-k, and its bound.

_DEEPSEEK_V2: dict[str, Any] = {"normalize": False, "groups": 8, "kept_groups": 3, "group_top": 1}
_BIASED: dict[str, Any] = {"score": "sigmoid", "bias": True, "scale": 2.5}
MODELS: dict[str, tuple[int, dict[str, Any]]] = {  # The experts, and the arguments of `route`.
    "Mixtral": (8, {"k": 2}),
    "gpt-oss-20b": (32, {"k": 4}),
    "gpt-oss-120b": (128, {"k": 4}),
    "Qwen3": (128, {"k": 8}),
    "Qwen3-Coder": (160, {"k": 8}),
    "Qwen3.5": (256, {"k": 8}),
    "Qwen3-Next": (512, {"k": 10}),
    "DeepSeek-V2-Lite": (64, {"k": 6, "normalize": False}),
    "OLMoE": (64, {"k": 8, "normalize": False}),
    "DeepSeek-V2": (160, {"k": 6, **_DEEPSEEK_V2}),
    "DeepSeek-V3": (256, {"k": 8, "groups": 8, "kept_groups": 4, **_BIASED}),
    "Kimi K2": (384, {"k": 8, **_BIASED}),
    "Nemotron 3": (512, {"k": 22, **_BIASED}),
    "DeepSeek-V4": (256, {"k": 6, "score": "sqrt_softplus", "bias": True}),
    "Llama 4 Scout": (16, {"k": 1, "score": "sigmoid", "normalize": False}),
    "Llama 4 Maverick": (128, {"k": 1, "score": "sigmoid", "normalize": False}),
}
