import sys

from speculative.cli.main import main

sys.exit(main())
