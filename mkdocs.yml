site_name: bridge-flower
site_description: Byzantine-resilient decentralised learning for Flower
site_dir: build/site
# Links end in .html, so that the site also opens from disk.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Installing: install.md
      - Audit your Flower app: audit.md
      - Your own model and data: own-task.md
      - Fine-tuning: fine-tuning.md
      - Your own data files: own-data.md
      - Your own graph: graphs.md
      - Simulate your Flower app: own-app.md
      - Add screening to your app: drop-in.md
      - Sweeps and reports: sweeps.md
      - An attack's worst scale: worst-scale.md
      - Real devices: deployment.md
      - Running a fleet: fleet.md
      - Compression: compression.md
      - Monitoring: monitoring.md
      - Restarts and recovery: recovery.md
      - SuperLink outages: outages.md
      - Cores, clusters and GPUs: clusters.md
  - Defences and attacks:
      - Methods: methods.md
      - Aggregation rules: rules.md
      - The robust algorithm: robust.md
      - Attacks: attacks.md
      - Guarantees: guarantees.md
      - Security: security.md
  - Results:
      - Accuracy: accuracy.md
      - Experiments: experiments.md
      - Performance: performance.md
  - Reference:
      - Configuration: configuration.md
      - API reference: reference.md
      - Glossary: glossary.md
      - Architecture: architecture.md

theme:
  name: readthedocs
  highlightjs: false # The theme would load it from another host. Pygments highlights instead.
extra_css: [site.css, pygments.css]

hooks: [scripts/site_hooks.py]
watch: [README.md, bridge_flower]

not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's anchors, so that a link to a heading works both there and on the site.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/reference_extension.py]
            docstring_style: google
            docstring_section_style: list
            filters: public # In a module, these are the names in `__all__`.
            # The strategies inherit these from a private class, which has no entry of its own.
            inherited_members: [models, start]
            show_if_no_docstring: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false
            group_by_category: false
