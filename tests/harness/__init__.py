"""Real processes and servers for the tests."""
