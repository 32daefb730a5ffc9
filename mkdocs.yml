site_name: mask-rcnn
site_description: Mask R-CNN for current TensorFlow, with matterport's API and checkpoints
site_dir: build/manual
use_directory_urls: false
exclude_docs: /tools/
hooks: [docs/tools/front_page.py]
watch: [README.md]

nav:
  - Start: index.md
  - Tasks:
      - Train on your photos: training.md
      - Find where a model is wrong: mistakes.md
      - How far to trust a score: trust.md
      - Correct labels: labelling.md
      - Count and measure: measuring.md
      - Video and tracking: video.md
      - Microscope images: microscopy.md
      - Find keypoints: keypoints.md
      - Set up a GPU: gpu-setup.md
      - Use several GPUs: multi-gpu.md
      - Extending the network: extending.md
      - Come from matterport: migrating.md
      - Deploy a model: deploying.md
      - Serve a model: serving.md
  - Reference:
      - Python API: api.md
      - settings.md
      - recipe.md
      - evaluation.md
      - formats-written.md
      - detection.md
      - intensity.md
      - distributed.md
      - server-api.md
      - datasets.md
      - splits.md
      - outputs.md
      - augmentation.md
      - backbones.md
      - optimizers.md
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
  name: readthedocs
  # The highlighter would be fetched from another site.
  highlightjs: false

markdown_extensions:
  - toc: { permalink: true }
