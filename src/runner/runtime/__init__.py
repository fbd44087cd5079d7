"""From a package to a call, under `exec` and through `runner.load`."""
