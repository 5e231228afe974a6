"""The calibfeed server. Run it with `calibfeed serve`."""
