import sys

from bench.harness import run_package

sys.exit(run_package("bench.scale", sys.argv[1:]))
