project:
  type: website
  render: [index.ipynb, "tutorials/*.ipynb", "guides/*.ipynb", "api/*.ipynb"]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    contents:
      - text: Start
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/script.ipynb
          - tutorials/notebook.ipynb
          - tutorials/several_forwards.ipynb
          - tutorials/resuming.ipynb
          - tutorials/several_machines.ipynb
      - section: Guides
        contents:
          - guides/moving.ipynb
          - guides/reference.ipynb
          - guides/features.ipynb
          - guides/faults.ipynb
          - guides/troubleshooting.ipynb
          - guides/performance.ipynb
          - guides/tested.ipynb
          - guides/how_it_works.ipynb
      - section: Source
        contents: "api/*.ipynb"

metadata-files: [nbdev.yml]
