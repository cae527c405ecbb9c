site_name: gan-controls
site_description: GIRAFFE HD and Ctrl-SIS in JAX and Flax
site_dir: build/site

theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      min_search_length: 2  # for "R1"
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            inherited_members: true
            preload_modules: [gan_core]  # for inherited methods such as `export`
            filters:  # Private names, and members that only the packages call.
              - "!^(_|validate_|require_|compute_ray_directions$|generate_on_device$)"
              - "!^(chunk_size|group|prior|title)$"

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - Tutorials:
      - The studio: studio.md
      - Rendering: rendering.md
      - Training: training.md
      - Ctrl-SIS directions: directions.md
  - How-to guides:
      - Train on your images: your-photos.md
      - Train on your label maps: your-label-maps.md
      - Edit a real image: your-own-photo.md
      - Export depth maps and meshes: geometry.md
      - Export a model: exports.md
      - Load PyTorch checkpoints: checkpoints.md
      - Check a new machine: self-check.md
      - Run on TPUs and clusters: clusters.md
      - Reproduce the papers: reproducing.md
      - Troubleshoot: troubleshooting.md
  - Reference:
      - Python API: api.md
      - Configuration: settings.md
      - Metrics: scores.md
      - GIRAFFE: giraffe.md
      - OASIS, SPADE and SC-GAN: label-map-models.md
      - Dataset layouts: dataset-layouts.md
      - Class lists: class-lists.md
      - Outputs: outputs.md
      - Caches: caches.md
  - Explanation:
      - Architecture: architecture.md
      - GPUs and TPUs: accelerators.md
      - Performance: performance.md
      - Measurements: measurements.md
      - Ctrl-SIS results: results.md
      - Differences from the upstream code: differences.md
      - Limits: limits.md
