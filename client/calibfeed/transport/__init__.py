"""What a `Connection` stands on: addresses, channels, retries and the embedded server."""
