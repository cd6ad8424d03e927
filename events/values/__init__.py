"""Amounts, durations, arrays and field types: how people write each, and how it is stored."""
