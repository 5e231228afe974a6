"""From a prepared table to the batches of one rank."""
