"""The assemblers for the architectures whose machine code no test runs.

From CUDA 12.8 to 13.2.1, ptxas can leave stale values in registers after nested branches (NVIDIA's
release notes for CUDA 13.3). The DSL has ptxas 12.9 built in. It serves sm_90, where the GPU tests
run every cubin, and the other architectures' PTX goes to a ptxas from outside that range.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path


@dataclass(frozen=True)
class Assembler:
    package: str  # On PyPI.
    version: str
    ptx_version: str | None = None  # The newest that it reads, if the DSL writes a newer one.

    @property
    def requirement(self) -> str:
        return f"{self.package}=={self.version}"

    def program(self) -> Path:
        """The package's own ptxas. One on the PATH could be of any version."""
        for found in metadata.distributions(name=self.package):
            for file in found.files or ():
                if file.name == "ptxas" and found.version == self.version:
                    return Path(file.locate())
        raise RuntimeError(f"these kernels need their own ptxas: pip install {self.requirement}")

    def assemble(self, ptx: str, arch: str) -> bytes:
        if self.ptx_version:
            ptx = re.sub(r"(?m)^\.version .*", f".version {self.ptx_version}", ptx)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx.rstrip("\0"))
            command = [str(self.program()), f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                raise RuntimeError(f"ptxas {self.version} failed:\n{result.stderr}")
            return Path(folder, "kernel.cubin").read_bytes()


_CUDA_12 = Assembler("nvidia-cuda-nvcc-cu12", "12.6.85", ptx_version="8.5")  # For driver R525.
_CUDA_13 = Assembler("nvidia-cuda-nvcc", "13.3.73")  # For R580. CUDA 12.6 has no Blackwell.
ASSEMBLERS = {"sm_80": _CUDA_12, "sm_100": _CUDA_13, "sm_120": _CUDA_13}


def needed(archs: Iterable[str]) -> list[Assembler]:
    return list(dict.fromkeys(ASSEMBLERS[arch] for arch in archs if arch in ASSEMBLERS))
