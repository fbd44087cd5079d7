"""Exporting a module as a graph, and rewriting that graph so that each engine runs it rightly and fast."""
