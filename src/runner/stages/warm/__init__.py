"""The warm stage: pay for kernel search and compiling ahead of time."""
