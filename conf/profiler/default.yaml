# Skip 12 steps, warm up for 5, record 3: the defaults.
{}
