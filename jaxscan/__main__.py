import sys

from jaxscan._cli import main

sys.exit(main())
