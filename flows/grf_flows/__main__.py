import sys

from grf_flows.cli import main

sys.exit(main())
