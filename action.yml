name: hfquant
description: Quantize a Hugging Face model, measure it, and push it with its card. Or keep a fleet of them up to date.
branding: {icon: minimize-2, color: blue}

inputs:
  source: {description: A Hub id or a folder. A recipe file may name it instead., default: ""}
  recipe: {description: A built-in recipe or a file., default: ""}
  revision: {description: "The source's branch, tag or commit.", default: ""}
  require: {description: "Requirements such as cosine>=0.99, one a line.", default: ""}
  max-size: {description: "A limit on the weight files, such as 90MB.", default: ""}
  calibration: {description: Data to calibrate on., default: ""}
  eval-data: {description: Data to measure on., default: ""}
  column: {description: The data's input column., default: ""}
  label-column: {description: The data's label column., default: ""}
  trust-remote-code: {description: Run the Python code in the model's repo., default: "false"}
  install-line: {description: How the card says to install hfquant., default: ""}
  output: {description: The folder for the result. By default a temporary one., default: ""}
  push: {description: The repo to push to., default: ""}
  private: {description: "true or false. A new repo is otherwise as open as the source.", default: ""}
  branch: {description: The branch to push to., default: ""}
  tag: {description: A tag for the commit., default: ""}
  create-pr: {description: Open a pull request., default: "false"}
  measure-only: {description: "Push nothing, whatever a recipe or a fleet names.", default: "false"}
  fleet: {description: A fleet file to sync. It takes the place of source and the inputs that go with it., default: ""}
  plan: {description: "With fleet, only list what is stale.", default: "false"}
  only: {description: "With fleet, one destination or source.", default: ""}
  token: {description: A Hub token with write access., default: ""}
  trusted-repo: {description: "The repo for which to use trusted publishing. The job needs id-token: write.", default: ""}
  source-token: {description: A Hub token that can read a private or gated source., default: ""}
  extras: {description: "hfquant's extras to install.", default: "data,peft"}
  cache: {description: Cache downloads between runs. Never done when source-token is given., default: "true"}

outputs:
  repo: {description: The repo that was pushed to., value: "${{ steps.run.outputs.repo }}"}
  commit: {description: The commit that holds the model., value: "${{ steps.run.outputs.commit }}"}
  figures: {description: "The measured figures, as JSON.", value: "${{ steps.run.outputs.figures }}"}
  folder: {description: The folder that holds the result., value: "${{ steps.run.outputs.folder }}"}
  matrix: {description: "With plan, the stale models as a job matrix.", value: "${{ steps.run.outputs.matrix }}"}
  stale: {description: "With plan, whether there are any.", value: "${{ steps.run.outputs.stale }}"}
  results: {description: "With fleet, each model's outcome, as JSON.", value: "${{ steps.run.outputs.results }}"}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false

    - if: inputs.cache == 'true' && inputs.source-token == '' && inputs.plan != 'true'
      uses: actions/cache@v4
      with:
        path: ${{ runner.temp }}/hfquant-downloads
        key: hfquant-${{ inputs.source || inputs.only || inputs.fleet || inputs.recipe }}-${{ github.run_id }}
        restore-keys: hfquant-${{ inputs.source || inputs.only || inputs.fleet || inputs.recipe }}-

    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/hfquant-venv"
        pip=("$RUNNER_TEMP/hfquant-venv/bin/python" -m pip install --quiet)
        "${pip[@]}" torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
        "${pip[@]}" "${GITHUB_ACTION_PATH}${EXTRAS:+[$EXTRAS]}"

    - id: run
      shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        RECIPE: ${{ inputs.recipe }}
        REVISION: ${{ inputs.revision }}
        REQUIRE: ${{ inputs.require }}
        MAX_SIZE: ${{ inputs.max-size }}
        CALIBRATION: ${{ inputs.calibration }}
        EVAL_DATA: ${{ inputs.eval-data }}
        COLUMN: ${{ inputs.column }}
        LABEL_COLUMN: ${{ inputs.label-column }}
        TRUST_REMOTE_CODE: ${{ inputs.trust-remote-code }}
        INSTALL_LINE: ${{ inputs.install-line }}
        OUTPUT: ${{ inputs.output }}
        PUSH: ${{ inputs.push }}
        PRIVATE: ${{ inputs.private }}
        BRANCH: ${{ inputs.branch }}
        TAG: ${{ inputs.tag }}
        CREATE_PR: ${{ inputs.create-pr }}
        MEASURE_ONLY: ${{ inputs.measure-only }}
        FLEET: ${{ inputs.fleet }}
        PLAN: ${{ inputs.plan }}
        ONLY: ${{ inputs.only }}
        TOKEN: ${{ inputs.token }}
        TRUSTED_REPO: ${{ inputs.trusted-repo }}
        HFQUANT_SOURCE_TOKEN: ${{ inputs.source-token }}
      run: |
        export HF_HUB_CACHE="$RUNNER_TEMP/hfquant-downloads"
        if [[ $TOKEN ]]; then export HF_TOKEN="$TOKEN"; fi
        if [[ $TRUSTED_REPO ]]; then export HF_OIDC_RESOURCE="$TRUSTED_REPO"; fi

        arguments=(--github)
        value() { if [[ $2 =~ [^[:space:]] ]]; then arguments+=("$1=$2"); fi; }
        switch() {
          case $2 in
            true | True | TRUE) arguments+=("$1") ;;
            false | False | FALSE) arguments+=(${3:+"$3"}) ;;
            "") ;;
            *) echo "Error: the input for $1 must be true or false." >&2 && exit 2 ;;
          esac
        }
        switch --no-push "$MEASURE_ONLY"
        if [[ $FLEET ]]; then
          switch --plan "$PLAN"
          value --only "$ONLY"
          exec "$RUNNER_TEMP/hfquant-venv/bin/hfquant" sync "${arguments[@]}" -- "$FLEET"
        fi

        value --recipe "$RECIPE"
        value --revision "$REVISION"
        while IFS= read -r line; do value --require "$line"; done <<<"$REQUIRE"
        value --max-size "$MAX_SIZE"
        value --calibration "$CALIBRATION"
        value --eval-data "$EVAL_DATA"
        value --column "$COLUMN"
        value --label-column "$LABEL_COLUMN"
        switch --trust-remote-code "$TRUST_REMOTE_CODE"
        value --install-line "$INSTALL_LINE"
        value --output "${OUTPUT:-$(mktemp -d "$RUNNER_TEMP/hfquant.XXXXXX")}"
        value --push "$PUSH"
        switch --private "$PRIVATE" --public
        value --branch "$BRANCH"
        value --tag "$TAG"
        switch --create-pr "$CREATE_PR"
        exec "$RUNNER_TEMP/hfquant-venv/bin/hfquant" convert "${arguments[@]}" -- ${SOURCE:+"$SOURCE"}
