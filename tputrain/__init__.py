"""What a user does with the training core."""
