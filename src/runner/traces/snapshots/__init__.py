"""Memory snapshots of torch's caching allocator."""
