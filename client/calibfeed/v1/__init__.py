"""Generated from proto/calibfeed/v1 by `make proto`."""
