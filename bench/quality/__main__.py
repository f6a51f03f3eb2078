import sys

from bench.harness import run_package

sys.exit(run_package("bench.quality", sys.argv[1:]))
