import sys

from attnhub.cli import main

sys.exit(main())
