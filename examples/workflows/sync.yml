# Keeps every model of models.yaml current, a runner to each. Replace OWNER/hfquant@v0.2.0 with where your hfquant lives.
name: Sync the fleet

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: hfquant-sync

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      stale: ${{ steps.plan.outputs.stale }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - id: plan
        uses: OWNER/hfquant@v0.2.0
        with:
          fleet: models.yaml
          plan: true
          token: ${{ secrets.HF_TOKEN }}

  convert:
    needs: plan
    if: ${{ !cancelled() && needs.plan.outputs.stale == 'true' }}  # even if one entry could not be planned
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - uses: OWNER/hfquant@v0.2.0
        with:
          fleet: models.yaml
          only: ${{ matrix.destination }}
          token: ${{ secrets.HF_TOKEN }}
