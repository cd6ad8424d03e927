"""Jobs' stdout and stderr: files on the node that ran them, served to any machine over Pub/Sub."""
