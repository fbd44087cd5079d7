"""One module for each compiler that can build and run a package."""
