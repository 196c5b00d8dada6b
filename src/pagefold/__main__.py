import sys

from pagefold._tools.cli.main import main

sys.exit(main())
