"""The embed stage: put kernel caches into a program, or ship them to another machine."""
