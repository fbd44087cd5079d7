"""Which shapes are warmed, in how much time, and what became of each. Needs no torch."""
