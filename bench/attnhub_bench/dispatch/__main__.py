import sys

from attnhub_bench.dispatch.cli import main

sys.exit(main())
