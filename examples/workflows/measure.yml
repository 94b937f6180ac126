# Shows what a change to the fleet would publish. Replace OWNER/hfquant@v0.2.0 with where your hfquant lives.
name: Measure

on:
  pull_request:
    paths: [models.yaml, "recipes/**"]

permissions:
  contents: read

jobs:
  measure:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: OWNER/hfquant@v0.2.0
        with:
          fleet: models.yaml
          measure-only: true
