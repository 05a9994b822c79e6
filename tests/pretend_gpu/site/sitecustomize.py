"""Python runs this as it starts. Once one of these libraries has been imported, its CUDA parts are replaced."""

import importlib.machinery
import sys

LIBRARIES = ("torch", "torchvision", "bitsandbytes")


class AfterImport:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in LIBRARIES else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            from pretend_gpu import kernels, libraries

            kernels.replace("aten" if name == "torch" else name)
            if name == "torch":
                libraries.replace_nccl()
                libraries.replace_inductor()

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, AfterImport())
