"""Where and when the chunks of a build are mapped: here, in copies of this process, or on Ray."""
