import sys

from wcl_fast.selfcheck.survey import main

if __name__ == "__main__":
    sys.exit(main())
