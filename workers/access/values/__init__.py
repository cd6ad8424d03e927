"""Large arguments and results: files on the machine that made them, of which only references pass through Redis."""
