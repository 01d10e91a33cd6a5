import sys

from attnhub_bench import main

sys.exit(main())
