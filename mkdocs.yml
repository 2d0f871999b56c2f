site_name: safeops
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Which tool do I need: which-tool.md
  - Errors and their fixes:
      - Unpadding and the patch: llama.md
      - Position ids: positions.md
      - Graphs over time: graphs.md
      - Evaluation: evaluation.md
      - Large vocabularies: large-vocabulary.md
  - Models that the patch supports: models.md
  - Any device-side assert: guard.md
  - Any out-of-memory error: out-of-memory.md
  - Fitting a run into a GPU: fitting.md
  - Metrics: metrics.md
  - Commands:
      - safeops eval: eval-command.md
      - safeops memory: memory.md
      - safeops doctor: doctor.md
  - Moving over: moving.md
  - Training stacks: stacks.md
  - Padding and attention: operations.md
  - API reference: api.md
  - Benchmarks: benchmarks.md
  - Supported versions: versions.md
  - Architecture: architecture.md
  - Development: development.md
  - Simulated GPUs: simulator.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
