# GitHub's own actions go by their major version, and the examples name hfquant by a release.
rules:
  unpinned-uses:
    config:
      policies:
        actions/*: ref-pin
        OWNER/hfquant: ref-pin
        "*": hash-pin
