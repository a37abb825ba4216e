project:
  output-dir: _docs

website:
  title: "fastai_ddp_safe"
  site-url: "/"
  description: "Data-parallel fastai training with the result of one process, no silent hang and no lost work"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
