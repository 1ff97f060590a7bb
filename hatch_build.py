"""Compiles the kernels into the source tree, and puts them in the wheel."""

import runpy
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        kernels = runpy.run_path(str(Path(self.root, "operators", "kernels", "build.py")))
        library = kernels["build_library"]()
        # The library does not link to Python, so one wheel serves every version.
        build_data.update(pure_python=False, tag=f"py3-none-{kernels['platform_tag']()}")
        build_data["artifacts"].append(f"/operators/kernels/{library.name}")
