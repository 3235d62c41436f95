"""Self-contained HTML pages about a run or several, and each image's answer as CSV."""
