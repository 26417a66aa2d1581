"""`python -m optimus_fx` is the `optimus-fx` command."""

from optimus_fx.api.cli import main

raise SystemExit(main())
