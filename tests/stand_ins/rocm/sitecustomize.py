"""Makes the CPU build of torch look like a ROCm build with one AMD GPU, once a program imports torch."""

import importlib.util
import sys

# This file hides the one in tests/programs.
if importlib.util.find_spec("rare_collections"):
    importlib.import_module("rare_collections")


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch" or vars(self).get("finding"):
            return None
        self.finding = True
        spec = importlib.util.find_spec(name)
        self.finding = False
        execute = spec.loader.exec_module

        def execute_and_replace(module):
            execute(module)
            importlib.import_module("stand_in_gpu").install()

        spec.loader.exec_module = execute_and_replace
        return spec


sys.meta_path.insert(0, AfterTorch())
