"""Only for runs that hftrain 0.1.0 started. Their manifests have no checksums, and no digest of the held-out data."""
