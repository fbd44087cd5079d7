"""C and C++ headers that hold cache files as arrays."""
