"""What every kernel class provides to the compiler and the manifest."""

import inspect
from typing import Any

from cutlass import Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.dsl import floats, ptx
from kernels.primitives.dsl.layout import Arena, Formula

Pointer = Int64  # A byte address in global memory, aligned to 16.


class Kernel:
    """One configuration of an algorithm. Subclasses put the device code in `kernel`."""

    fmt: Format
    threads: int
    resident_blocks: int = 0  # If set, caps the registers so that this many blocks fit on an SM.
    has_clusters: bool = False  # The compiler sets it, from the architecture.
    waits: bool = False  # Whether it has called `take_turn`.
    kernel: Any
    layout: Any = None  # A method of an `Arena` and of any of the kernel's parameters, by name.

    def facts(self) -> dict[str, Any]:
        """What the planner must know beyond the configuration. It travels in the manifest."""
        arena = Arena(0)
        if self.layout:
            _, *names = inspect.signature(self.layout).parameters
            self.layout(arena, *map(Formula, names))
        return {
            "threads": self.threads,
            "waits": self.waits,
            "shared_bytes": arena.size(),
            "per_chunk": self.fmt.per_chunk,
            "softmax_codes": floats.codes(self.fmt),
        }

    def take_turn(self) -> None:
        """Call first, in a kernel that may follow another of its plan. It can then start early."""
        self.waits = True
        if self.has_clusters:  # The same architectures have dependent launch.
            ptx.follow_previous_launch()

    def examples(self) -> dict[str, Any]:
        """An argument for each parameter, to trace the kernel with."""

        def example(kind: Any) -> Any:
            is_record = issubclass(kind, tuple)
            return kind(*map(example, kind.__annotations__.values())) if is_record else kind(1)

        parameters = inspect.signature(self.kernel).parameters
        return {name: example(it.annotation) for name, it in parameters.items()}

    def parameters(self) -> dict[str, Any]:
        """The type of each scalar that a launch passes. A named tuple stands for its fields."""

        def flat(record: dict[str, Any]) -> dict[str, Any]:
            scalars: dict[str, Any] = {}
            for name, it in record.items():
                scalars |= flat(it._asdict()) if hasattr(it, "_fields") else {name: type(it)}
            return scalars

        return flat(self.examples())

    @cute.jit
    def __call__(self, blocks: Int32, *arguments: Any) -> None:
        # Never run: the bridge launches the cubin. The grid must still be a run-time value, or
        # the DSL folds the block index to a constant.
        self.kernel(*arguments).launch(
            grid=[blocks, 1, 1], block=[self.threads, 1, 1], min_blocks_per_mp=self.resident_blocks
        )
