"""With this folder and tests/stand_in on PYTHONPATH, every Python takes the stand-in for its card.

Nothing happens until torch is imported, which most processes never do.
"""

import sys
from importlib import import_module
from importlib.machinery import PathFinder

AFTER_IMPORT = {
    "torch": ("torch_cuda", "install"),
    "fastsafetensors": ("cardless_peers", "patch_fastsafetensors"),
    "instanttensor": ("cardless_peers", "patch_instanttensor"),
    "runai_model_streamer": ("cardless_peers", "patch_runai"),
    "safetensors": ("cardless_peers", "patch_safetensors"),
}


class Patching:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in AFTER_IMPORT else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                patches, function = AFTER_IMPORT[name]
                getattr(import_module(patches), function)()

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patching())
