"""Stands in for SGLang's compiled kernels, which its wheel for GPUs cannot load on a CPU.

Its modules import them by name. Calling one is an error, so no weight can depend on a stand-in.
"""

import importlib.abc
import importlib.machinery
import sys
import types

import torch

# Models look these up as they are imported.
OPERATORS = """fused_moe_router_cpu fused_qk_gemma_rmsnorm_cpu fused_qk_gemma_rmsnorm_with_gate_cpu
    fused_qkvzba_split_reshape_cat_contiguous_cpu fused_sigmoid_mul_cpu
    gemma_qkv_rmsnorm_cpu""".split()  # noqa: SIM905


class Absent(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def kernel(*_, **__):
            raise NotImplementedError(f"the kernel {self.__name__}.{name} is absent")

        return kernel


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        # SGLang has a substitute of its own for that one.
        is_kernel = name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_kernel else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


sys.meta_path.insert(0, Finder())
for _name in OPERATORS:
    setattr(torch.ops.sgl_kernel, _name, getattr(Absent("sgl_kernel"), _name))
