site_name: ppl
site_description: Write the sampler, get the density
strict: true
use_directory_urls: false  # so that the built pages open from the disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
extra_css: [site.css]

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    primary: black

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 3
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - first-steps.md
  - Guide:
      - inversion.md
      - densities.md
      - solvers.md
      - measures.md
      - integrals.md
      - objects.md
      - modelling.md
      - inference.md
      - mixed.md
      - gamma.md
      - refusals.md
  - Going further:
      - scale.md
      - ecosystem.md
      - migrating.md
      - extending.md
  - Reference:
      - api.md
      - operations.md
      - limits.md
      - performance.md
  - How it works:
      - toy.md
      - architecture.md
