"""calibfeed beside its peers. `make bench` runs it; docs/performance.md explains each row."""
