"""What client and server agree on: plain values to protobuf messages and back."""
