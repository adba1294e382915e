"""Where the stages find what the build stage made."""

import os
from dataclasses import dataclass
from pathlib import Path

from kit.contents import ROOT

KIT_WORK = ROOT / "build-gpu"
"""Apart from .venv and build/, which may be another machine's."""


@dataclass(frozen=True)
class Workspace:
    venv: Path
    build: Path

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    def environment(self, offline: bool) -> dict[str, str]:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        path = [str(self.venv / "bin"), os.environ["PATH"], str(toolkit / "bin")]
        return {
            **os.environ,
            **({"HF_HUB_OFFLINE": "1"} if offline else {}),
            "PATH": os.pathsep.join(path),
            "TPLOAD_BUILD_DIR": str(self.build),
            "PYTHONUNBUFFERED": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }
