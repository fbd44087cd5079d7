"""The closing checks, which time calls in fresh processes."""
