site_name: bridge-flower
site_description: Byzantine-resilient decentralised learning for Flower
site_dir: build/site
# Links end in .html, so that the site also opens from disk.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Your own work:
      - Audit your Flower app: audit.md
      - Add screening to your app: drop-in.md
      - Your own model: own-model.md
      - Data and graphs: data.md
  - Defences and attacks:
      - Methods: methods.md
      - The robust algorithm: robust.md
      - Attacks: attacks.md
      - Sweeps, clusters and GPUs: sweeps.md
  - Deployment:
      - Real devices: devices.md
      - Operations: operations.md
      - Security and privacy: security.md
  - Look-up:
      - Results: results.md
      - Reference: reference.md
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
