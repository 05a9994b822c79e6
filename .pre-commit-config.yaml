# The hooks use the project's own environment, so their versions are those of constraints.txt.
exclude: ^tests/fixtures/
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(accel_trainer|recipes)/
        pass_filenames: false
      - id: import-contract
        name: import contract
        entry: .venv/bin/lint-imports
        language: system
        files: ^accel_trainer/
        pass_filenames: false
