import sys

from bench.qualify.run import main

sys.exit(main())
