"""Finds out, before any work, whether the token can push to a repo, and names the cause if it cannot."""

from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, errors

from hfquant.errors import InputError
from hfquant.hub.network import retrying, status_of, trusted_resource


def full_name(api: HfApi, repo: str) -> str:
    """Returns `repo` as owner/name. A bare name belongs to the token's owner."""
    if "/" in repo:
        return repo
    resource = trusted_resource()
    return f"{resource.partition('/')[0] if resource else _account(api)['name']}/{repo}"


def check_publisher_covers(repo: str) -> None:
    resource = trusted_resource()
    if resource is None or resource.casefold() == repo.casefold():
        return
    scope = "can write only to that repo" if "/" in resource else "is a user's, and can only read"
    raise InputError(
        f"HF_OIDC_RESOURCE is {resource!r}, so the trusted publisher's token {scope}. "
        f"Set it to {repo}, or unset it to use HF_TOKEN."
    )


def check_can_create(api: HfApi, repo: str) -> None:
    if trusted_resource():
        raise InputError(
            f"A trusted publisher cannot create {repo}. Create it on the Hub, and add the publisher in its settings."
        )
    account, owner = _account(api), repo.partition("/")[0]
    if _token(account).get("role") == "read":
        raise InputError(f"The token can only read, so it cannot create {repo}. Use one with write access.")
    namespace = _namespace(account, owner)
    if namespace is None or namespace.get("roleInOrg") in ("read", "no_access"):
        raise InputError(
            f"{account['name']} cannot create repos under {owner}. Push to {account['name']}/..., or ask for access."
        )
    if _lacks(account, "repo.write", repo):
        raise InputError(
            f"The fine-grained token has no write access to {owner}'s repos, so it cannot create {repo}. "
            "Grant that in the token's settings, or create the repo and grant write access to it alone."
        )


def check_can_write(api: HfApi, repo: str, create_pr: bool) -> None:
    try:
        retrying(lambda: api.auth_check(repo, write=True), 3)
        return
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (401, 403, 404):
            raise
    if trusted_resource():
        raise InputError(f"The trusted publisher's token has no write access to {repo}. Check the repo's settings.")
    account = _account(api)
    if create_pr:
        _check_can_propose(api, account, repo)
    elif _token(account).get("role") == "read":
        raise InputError(f"The token can only read, so it cannot push to {repo}. Use one with write access.")
    elif _lacks(account, "repo.write", repo):
        raise InputError(f"The fine-grained token has no write access to {repo}. Grant that in the token's settings.")
    else:
        raise InputError(f"{account['name']} has no write access to {repo}. Ask for it, or pass --create-pr.")


def _check_can_propose(api: HfApi, account: dict[str, Any], repo: str) -> None:
    """Raises unless the token can open a pull request. Any account may open one, but not with every token."""
    if _lacks(account, "discussion.write", repo):
        raise InputError(
            f"The fine-grained token has no access to open pull requests on {repo}. "
            "Grant that in the token's settings, under discussions."
        )
    try:  # this asks how a small file would be uploaded, and uploads nothing
        retrying(lambda: api.preupload_lfs_files(repo, [CommitOperationAdd("README.md", b"\n")], create_pr=True), 3)
    except errors.HfHubHTTPError as error:
        if status_of(error) not in (401, 403):
            raise
        raise InputError(f"The token cannot open a pull request on {repo}. Use one with write access.") from None


def _account(api: HfApi) -> dict[str, Any]:
    try:
        return retrying(lambda: api.whoami(cache=True), 3)  # this route has a far stricter rate limit than the rest
    except errors.HfHubHTTPError as error:
        if status_of(error) != 401:
            raise
        raise InputError(
            "The Hub does not accept the token, which may have expired. "
            "Log in with `hf auth login`, or set HF_TOKEN to one with write access."
        ) from None


def _token(account: dict[str, Any]) -> dict[str, Any]:
    return (account.get("auth") or {}).get("accessToken") or {}


def _namespace(account: dict[str, Any], owner: str) -> dict[str, Any] | None:
    """Returns the record of the user or organization called `owner`, if the account is it or belongs to it."""
    return next(
        (one for one in (account, *account.get("orgs", ())) if one["name"].casefold() == owner.casefold()), None
    )


def _lacks(account: dict[str, Any], permission: str, repo: str) -> bool:
    """Whether the token is fine-grained, and has `permission` neither everywhere, nor on the repo, nor on its owner."""
    grants = _token(account).get("fineGrained")
    if grants is None or permission in grants.get("global", ()):
        return False
    owner = repo.partition("/")[0]
    owner_id = (_namespace(account, owner) or {}).get("id")
    entities = (scope["entity"] for scope in grants.get("scoped", ()) if permission in scope.get("permissions", ()))
    return not any(
        entity.get("name", "").casefold() in (repo.casefold(), owner.casefold())
        or (owner_id and entity.get("_id") == owner_id)
        for entity in entities
    )
