import sys

from .process import keep_values

keep_values(sys.argv[1])
