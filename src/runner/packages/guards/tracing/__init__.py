"""Trial calls: finding all that a forward pass reads and changes."""
