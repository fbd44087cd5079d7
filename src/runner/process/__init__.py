"""Starting child processes, hearing from them, and ending them."""
