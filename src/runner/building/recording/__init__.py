"""Recording a user's program, choosing which of its modules get packages, and timing the result."""
