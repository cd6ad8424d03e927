"""The identity socket, by which each Unix user of a shared cluster's machine gets the URL of their own account.

A root process serves it. The kernel tells each side who the other is, so a caller sends nothing, and only reads the
answer: JSON with `url` and `version`, or with `refused` for an error that lasts, or with `away` for one that may pass.
"""
