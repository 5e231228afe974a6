"""Recipes as YAML or JSON."""
