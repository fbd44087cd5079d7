"""One file for each engine that can build and run a package, and what several of them share."""
