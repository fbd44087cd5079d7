"""What the builder and the runtime share: a package's manifest, its inputs and outputs, its guards and its engines."""
