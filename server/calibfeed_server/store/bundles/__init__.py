"""A table as one file, which `export` writes and `import` reads."""
