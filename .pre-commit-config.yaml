repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, clang-format and mypy
        entry: scripts/lint --quick
        language: system
        pass_filenames: false
