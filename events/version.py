"""The release's number. It is a constant, as asking the installed package for it would slow every command's start."""

VERSION = "0.2.0.dev0"
