"""The cache folder: tables, manifests, uploads, publishing and eviction."""
