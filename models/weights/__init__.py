"""Published weights: a reader for each publisher, and loading them into our models."""
