import sys

from pagefold._cli.main import main

sys.exit(main())
