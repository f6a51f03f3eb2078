import sys

from bench.harness import run_package

sys.exit(run_package("bench.speed", sys.argv[1:]))
