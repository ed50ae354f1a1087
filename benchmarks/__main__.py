from benchmarks.bare import skip_package_init

skip_package_init()

from benchmarks.cli import main  # noqa: E402

raise SystemExit(main())
