"""Running work: directories, the child process, and the record of what happened."""
