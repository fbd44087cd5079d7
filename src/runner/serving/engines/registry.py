"""Every engine that can build a package."""

from runner.serving.engines.inductor import INDUCTOR

ENGINES = {engine.name: engine for engine in (INDUCTOR,)}
# A manifest of format 1 names no engine, and its package is this one's.
DEFAULT_ENGINE = ENGINES["inductor"]
