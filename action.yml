name: hfquant
description: Quantize a Hugging Face model, measure it, and push it with its card. Or keep a fleet of them up to date.
branding: {icon: minimize-2, color: blue}

inputs:
  source: {description: A Hub id or a folder. A recipe file may name it instead., default: ""}
  to: {description: "The runtime to write for: gguf, onnx, compressed-tensors or mlx. By default, hfquant's own checkpoint.", default: ""}
  recipe: {description: "A built-in recipe or a file. For GGUF, a type or several with commas.", default: ""}
  gguf-base: {description: "A float GGUF of the same model, for other architectures.", default: ""}
  revision: {description: "The source's branch, tag or commit.", default: ""}
  require: {description: "Requirements such as cosine>=0.99, one a line.", default: ""}
  max-size: {description: "A limit on the weight files, such as 90MB.", default: ""}
  calibration: {description: Data to calibrate on., default: ""}
  effort: {description: "How much to calibrate: low, medium or high.", default: ""}
  eval-data: {description: Data to measure on., default: ""}
  column: {description: The data's input column., default: ""}
  label-column: {description: The data's label column., default: ""}
  encoding: {description: "The text encoding of the data files, such as cp1251.", default: ""}
  trust-remote-code: {description: Run the Python code in the model's repo., default: "false"}
  install-line: {description: "How the card says to install hfquant. By default, from this Action's repository and ref.", default: ""}
  output: {description: The folder for the result. By default a temporary one., default: ""}
  push: {description: The repo to push to., default: ""}
  private: {description: "true or false. A new repo is otherwise as open as the source.", default: ""}
  branch: {description: The branch to push to., default: ""}
  tag: {description: A tag for the commit., default: ""}
  create-pr: {description: Open a pull request., default: "false"}
  overwrite-repo: {description: "Replace the weights of another model, commit, target or recipe in the repo.", default: "false"}
  measure-only: {description: "Push nothing, whatever a recipe or a fleet names.", default: "false"}
  fleet: {description: A fleet file to sync. Inputs that describe one model or its data are then refused., default: ""}
  plan: {description: "With fleet, only list what is stale.", default: "false"}
  only: {description: "With fleet, one destination or source.", default: ""}
  force: {description: "With fleet, convert what is current too.", default: "false"}
  token: {description: A Hub token with write access., default: ""}
  trusted-repo: {description: "The repo for which to use trusted publishing. The job needs id-token: write.", default: ""}
  source-token: {description: A Hub token that can read a private or gated source., default: ""}
  extras: {description: "hfquant's extras to install. A target's own packages are added.", default: "data,peft"}
  cache: {description: Cache up to 5 GB of public repos between runs. Never done when source-token is given., default: "true"}

outputs:
  repo: {description: The repo that was pushed to., value: "${{ steps.run.outputs.repo }}"}
  commit: {description: The commit that holds the model., value: "${{ steps.run.outputs.commit }}"}
  figures: {description: "The measured figures, as JSON.", value: "${{ steps.run.outputs.figures }}"}
  folder: {description: "The folder that holds the result. With fleet, only after a missed requirement or a failed push.", value: "${{ steps.run.outputs.folder }}"}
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
        update-environment: false  # the job's later steps keep their own Python

    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        TO: ${{ inputs.to }}
        RECIPE: ${{ inputs.recipe }}
        FLEET: ${{ inputs.fleet }}
      run: |
        # A container mounts this Python away from where it was built, so it must be told where its libpython is.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$PYTHON" -m venv "$RUNNER_TEMP/hfquant-venv"
        pip=("$RUNNER_TEMP/hfquant-venv/bin/python" -m pip install --quiet)
        "${pip[@]}" torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
        # The target may be named by the input, or in the recipe's or the fleet's file.
        mentions() { grep -qi -e "$1" <<<"$TO" || grep -qsi -e "$1" -- "$RECIPE" "$FLEET"; }
        if mentions gguf; then EXTRAS=${EXTRAS:+$EXTRAS,}gguf; fi
        if mentions onnx; then EXTRAS=${EXTRAS:+$EXTRAS,}onnx; fi
        "${pip[@]}" "${GITHUB_ACTION_PATH}${EXTRAS:+[$EXTRAS]}"

    # A cache key is the checksum of which models were asked for, then that of the weights which they brought.
    - id: models
      if: inputs.cache == 'true' && inputs.source-token == '' && inputs.plan != 'true'
      shell: bash
      env:
        SOURCE: ${{ inputs.source }}
        RECIPE: ${{ inputs.recipe }}
        REVISION: ${{ inputs.revision }}
        FLEET: ${{ inputs.fleet }}
        ONLY: ${{ inputs.only }}
      run: |
        checksum=$(printf '%s\0' "${SOURCE:-$RECIPE}" "$REVISION" "$FLEET" "$ONLY" | cksum)
        echo "prefix=hfquant-weights-${checksum// /.}-" >>"$GITHUB_OUTPUT"

    - id: restore
      if: steps.models.outputs.prefix != ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/hfquant-downloads
        key: ${{ steps.models.outputs.prefix }}
        restore-keys: ${{ steps.models.outputs.prefix }}

    - id: run
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        ACTION_REPOSITORY: ${{ github.action_repository }}
        ACTION_REF: ${{ github.action_ref }}
        SOURCE: ${{ inputs.source }}
        RECIPE: ${{ inputs.recipe }}
        REVISION: ${{ inputs.revision }}
        TO: ${{ inputs.to }}
        GGUF_BASE: ${{ inputs.gguf-base }}
        REQUIRE: ${{ inputs.require }}
        MAX_SIZE: ${{ inputs.max-size }}
        CALIBRATION: ${{ inputs.calibration }}
        EFFORT: ${{ inputs.effort }}
        EVAL_DATA: ${{ inputs.eval-data }}
        COLUMN: ${{ inputs.column }}
        LABEL_COLUMN: ${{ inputs.label-column }}
        ENCODING: ${{ inputs.encoding }}
        TRUST_REMOTE_CODE: ${{ inputs.trust-remote-code }}
        INSTALL_LINE: ${{ inputs.install-line }}
        OUTPUT: ${{ inputs.output }}
        PUSH: ${{ inputs.push }}
        PRIVATE: ${{ inputs.private }}
        BRANCH: ${{ inputs.branch }}
        TAG: ${{ inputs.tag }}
        CREATE_PR: ${{ inputs.create-pr }}
        OVERWRITE_REPO: ${{ inputs.overwrite-repo }}
        MEASURE_ONLY: ${{ inputs.measure-only }}
        FLEET: ${{ inputs.fleet }}
        PLAN: ${{ inputs.plan }}
        ONLY: ${{ inputs.only }}
        FORCE: ${{ inputs.force }}
        CACHE: ${{ inputs.cache }}
        TOKEN: ${{ inputs.token }}
        TRUSTED_REPO: ${{ inputs.trusted-repo }}
        HFQUANT_SOURCE_TOKEN: ${{ inputs.source-token }}
      run: |
        given() { [[ $1 =~ [^[:space:]] ]]; }
        refuse() { echo "Error: the input $1" >&2 && exit 2; }
        is_on() {
          case $2 in
            true | True | TRUE) return 0 ;;
            false | False | FALSE | "") return 1 ;;
            *) refuse "$1 must be true or false." ;;
          esac
        }
        arguments=(--github)
        value() { if given "$2"; then arguments+=("--$1=$2"); fi; }
        switch() { if is_on "$1" "$2"; then arguments+=("--${3:-$1}"); fi; }

        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        export HF_HUB_CACHE="$RUNNER_TEMP/hfquant-downloads"
        if [[ $TOKEN && $TRUSTED_REPO ]]; then refuse "token is not used with trusted-repo. To read, give source-token."; fi
        if [[ $TOKEN ]]; then export HF_TOKEN="$TOKEN"; fi
        if [[ $TRUSTED_REPO ]]; then export HF_OIDC_RESOURCE="$TRUSTED_REPO"; fi
        is_on cache "$CACHE" || true

        # Inside another composite action, the context names that one. The checkout's path always names this one.
        if [[ $GITHUB_ACTION_PATH =~ /_actions/([^/]+/[^/]+)/(.*[^/]) ]]; then
          ACTION_REPOSITORY=${BASH_REMATCH[1]} ACTION_REF=${BASH_REMATCH[2]}
        fi
        if [[ $ACTION_REPOSITORY && $ACTION_REF && ! $HFQUANT_INSTALL ]]; then
          url="git+${GITHUB_SERVER_URL:-https://github.com}/$ACTION_REPOSITORY@$ACTION_REF"
          export HFQUANT_INSTALL="pip install \"hfquant @ $url\""
        fi

        while IFS= read -r line; do value require "$line"; done <<<"$REQUIRE"
        value max-size "$MAX_SIZE"
        value install-line "$INSTALL_LINE"
        value branch "$BRANCH"
        switch create-pr "$CREATE_PR"
        switch overwrite-repo "$OVERWRITE_REPO"
        switch measure-only "$MEASURE_ONLY" no-push
        if is_on private "$PRIVATE"; then arguments+=(--private); elif [[ $PRIVATE ]]; then arguments+=(--public); fi

        if given "$FLEET"; then
          switch plan "$PLAN"
          switch force "$FORCE"
          value only "$ONLY"
          value() { if given "$2"; then refuse "$1 does not go with fleet, whose file describes each model."; fi; }
          switch() { if is_on "$1" "$2"; then value "$1" "$2"; fi; }
          value source "$SOURCE"
          command=sync operand=$FLEET
        else
          if is_on plan "$PLAN"; then refuse "plan needs fleet."; fi
          if is_on force "$FORCE"; then refuse "force needs fleet."; fi
          if given "$ONLY"; then refuse "only needs fleet."; fi
          OUTPUT=${OUTPUT:-$(mktemp -d "$RUNNER_TEMP/hfquant.XXXXXX")}
          command=convert operand=$SOURCE
        fi

        # These describe one model. With a fleet, `value` and `switch` now refuse them.
        value to "$TO"
        value recipe "$RECIPE"
        value gguf-base "$GGUF_BASE"
        value revision "$REVISION"
        value calibration "$CALIBRATION"
        value effort "$EFFORT"
        value eval-data "$EVAL_DATA"
        value column "$COLUMN"
        value label-column "$LABEL_COLUMN"
        value encoding "$ENCODING"
        switch trust-remote-code "$TRUST_REMOTE_CODE"
        value output "$OUTPUT"
        value push "$PUSH"
        value tag "$TAG"
        exec "$RUNNER_TEMP/hfquant-venv/bin/hfquant" "$command" "${arguments[@]}" -- ${operand:+"$operand"}

    # In the Hub's cache, a file is a link to a blob that is named by its hash.
    - id: weights
      if: ${{ !cancelled() && steps.models.outputs.prefix != '' }}
      shell: bash
      env:
        PREFIX: ${{ steps.models.outputs.prefix }}
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        cd "$RUNNER_TEMP/hfquant-downloads" 2>/dev/null || exit 0
        # Pull requests can read a saved cache. If it cannot be cleared of what is private, it gets no key.
        export LD_LIBRARY_PATH="${PYTHON%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$RUNNER_TEMP/hfquant-venv/bin/python" -m hfquant.hub.public_cache . || exit 0
        blobs=$(find . -type l \( -name '*.safetensors' -o -name '*.bin' \) -exec readlink {} \; | sort -u)
        checksum=$(cksum <<<"$blobs")
        if [[ $blobs ]]; then echo "key=$PREFIX${checksum// /.}" >>"$GITHUB_OUTPUT"; fi

    - if: ${{ !cancelled() && steps.weights.outputs.key != '' && steps.weights.outputs.key != steps.restore.outputs.cache-matched-key }}
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/hfquant-downloads
        key: ${{ steps.weights.outputs.key }}
