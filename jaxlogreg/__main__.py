from jaxlogreg.cli import main

raise SystemExit(main())
