project:
  type: website
  render: [index.ipynb, "tutorials/*.ipynb", "guides/*.ipynb", "api/**/*.ipynb"]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    tbl-colwidths: false
    code-overflow: wrap
    grid:
      body-width: 950px

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - text: Start
        href: index.ipynb
      - section: Tutorials
        contents:
          - tutorials/script.ipynb
          - tutorials/notebook.ipynb
          - tutorials/k_folds.ipynb
          - tutorials/hugging_face.ipynb
          - tutorials/several_forwards.ipynb
          - tutorials/does_not_fit.ipynb
          - tutorials/resuming.ipynb
          - tutorials/several_machines.ipynb
          - tutorials/bottleneck.ipynb
      - section: Guides
        contents:
          - guides/moving.ipynb
          - guides/reference.ipynb
          - guides/features.ipynb
          - guides/other_code.ipynb
          - guides/faults.ipynb
          - guides/troubleshooting.ipynb
          - guides/performance.ipynb
          - guides/tested.ipynb
          - guides/how_it_works.ipynb
      - section: Source
        contents:
          - api/compatibility.ipynb
          - section: basics
            contents: "api/basics/*.ipynb"
          - section: cluster
            contents: "api/cluster/*.ipynb"
          - section: comm
            contents: "api/comm/*.ipynb"
          - section: data
            contents: "api/data/*.ipynb"
          - section: parallel
            contents: "api/parallel/*.ipynb"
          - section: memory
            contents: "api/memory/*.ipynb"
          - section: evaluation
            contents: "api/evaluation/*.ipynb"
          - section: checkpoint
            contents: "api/checkpoint/*.ipynb"
          - section: loop
            contents: "api/loop/*.ipynb"
          - api/trainer.ipynb
          - section: launch
            contents: "api/launch/*.ipynb"
          - section: diagnostics
            contents: "api/diagnostics/*.ipynb"
          - api/cli.ipynb

metadata-files: [nbdev.yml]
