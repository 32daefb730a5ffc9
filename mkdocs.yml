site_name: mask-rcnn
site_description: Mask R-CNN for current TensorFlow, with matterport's API and checkpoints
site_dir: build/manual
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/front_page.py]
watch: [README.md, mrcnn]

nav:
  - Start: index.md
  - Tasks:
      - Train on your photos: training.md
      - Find where a model is wrong: mistakes.md
      - Correct labels: labelling.md
      - Count and measure: measuring.md
      - Video and tracking: video.md
      - Microscope images: microscopy.md
      - Use several GPUs: multi-gpu.md
      - Extending the network: extending.md
      - Come from matterport: migrating.md
      - Deploy a model: deploying.md
      - Serve a model: serving.md
  - Reference:
      - Python API: api.md
      - settings.md
      - datasets.md
      - splits.md
      - outputs.md
      - augmentation.md
      - backbones.md
      - optimizers.md
      - keypoints.md
      - weights.md
      - foreign-weights.md
      - schedulers.md
      - compatibility.md
  - Background:
      - accuracy.md
      - performance.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is read and never imported, so TensorFlow is not needed.
            allow_inspection: false
            # A docstring may describe several arguments on one line.
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
