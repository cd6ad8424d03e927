"""Jobs' stdout and stderr: files on the node that ran them, which it serves to other machines."""
