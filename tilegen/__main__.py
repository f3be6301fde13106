"""`python -m tilegen`."""

from tilegen.cli import main

raise SystemExit(main())
