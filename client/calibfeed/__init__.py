"""Prepares LLM calibration data once and feeds it to every rank of every job."""
