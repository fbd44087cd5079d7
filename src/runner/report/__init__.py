"""Records as people read them. Everything here is drawn from a run's files alone."""
