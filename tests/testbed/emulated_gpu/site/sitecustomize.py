"""Adapts torch to the emulator as soon as any process has imported it, and no sooner."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

import testbed.site.sitecustomize  # noqa: F401  This file hides it.


class TorchLoader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from testbed.emulated_gpu import adapt

        adapt.install()


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder())
