"""Ways to run a module's calls faster. Each turns a package into a callable that `dispatch.py` uses."""
