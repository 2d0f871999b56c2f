site_name: safeops
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Fix an error:
      - Out of memory in training: errors/out-of-memory.md
      - Out of memory in evaluation: errors/evaluation-memory.md
      - Out of memory with a large vocabulary: errors/large-vocabulary.md
      - Out of memory in unpad_input: errors/unpad-input.md
      - Device-side assert: errors/device-side-assert.md
      - Device-side assert at position ids: errors/position-ids.md
      - Illegal memory access: errors/illegal-memory-access.md
      - Tensors on two devices: errors/same-device.md
      - No kernel image, or no GPU: errors/no-kernel-image.md
  - How-to:
      - how-to/trainer.md
      - how-to/trl.md
      - how-to/distributed.md
      - how-to/fit.md
      - how-to/evaluate.md
      - how-to/graphs.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/patch.md
      - reference/differences.md
      - reference/models.md
      - reference/operations.md
      - reference/guard.md
      - reference/memory.md
      - reference/graphs.md
      - reference/evaluation.md
      - reference/metrics.md
      - reference/files.md
      - reference/versions.md
  - Explanation:
      - explanation/how-it-works.md
      - explanation/which-tool.md
      - explanation/benchmarks.md
  - Contributing:
      - contributing/development.md
      - contributing/architecture.md
      - contributing/simulator.md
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
