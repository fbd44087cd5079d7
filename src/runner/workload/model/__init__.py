"""A decoder-only transformer by its sizes, as the planners see it."""
