# Converts one model when you ask. Replace OWNER/hfquant@v0.2.0 with where your hfquant lives.
name: Convert a model

on:
  workflow_dispatch:
    inputs:
      source: {description: The model on the Hub, required: true}
      recipe: {description: The recipe, default: int8-dynamic}
      destination: {description: The repo to push to, required: true}

permissions: {}

jobs:
  convert:
    runs-on: ubuntu-latest
    steps:
      - uses: OWNER/hfquant@v0.2.0
        with:
          source: ${{ inputs.source }}
          recipe: ${{ inputs.recipe }}
          push: ${{ inputs.destination }}
          token: ${{ secrets.HF_TOKEN }}
