"""What is measured in a process of its own, some of it in a peer's environment."""
