"""The gRPC edge: requests in, typed errors out as status codes."""
