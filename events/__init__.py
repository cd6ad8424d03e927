"""Event types, amounts, the codec and the Redis streams."""
