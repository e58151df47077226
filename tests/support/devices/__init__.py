"""Models of each device and its driver, around the simulated RTL of a build directory."""
