"""Bytes to records: files, the Hub, presets."""
