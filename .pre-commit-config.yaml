# These run the tools of the active environment, which are the ones that CI runs: pip install -e ".[test,lint]".
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: mypy, name: mypy, entry: mypy, language: system, files: ^(src|kernels)/, pass_filenames: false}
      - {id: imports, name: import-linter, entry: lint-imports, language: system, files: ^(src|kernels)/, pass_filenames: false}
