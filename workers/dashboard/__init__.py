"""The dashboard: a read-only web page on a live cluster or an export, and `/metrics`."""
