"""The local cluster as commands see it: its folder, its embedded server, and starting and stopping it."""
