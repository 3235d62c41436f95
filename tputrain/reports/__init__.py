"""Self-contained HTML reports on runs and data audits, and each image's prediction as CSV."""
