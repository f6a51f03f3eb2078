import sys

from gpu_clustval._cli.main import main

sys.exit(main())
