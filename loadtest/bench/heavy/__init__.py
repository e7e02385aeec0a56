"""What the benchmarks of age and scale share: the heavy config, its traffic and a server that holds both."""
