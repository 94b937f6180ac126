"""Retries the Hub's transient failures, and turns its permanent ones into errors that say what to do."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from json import JSONDecodeError
from typing import Any, TypeVar

from huggingface_hub import errors
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from hfquant.common.progress import log
from hfquant.common.text import printable
from hfquant.errors import HfquantError, InputError

ATTEMPTS = 6
WINDOW = 300  # seconds; the Hub counts its rate limits in windows of this length
RATE_LIMIT_WAITS = (5, 10, 20, 40, 80, 160)  # for a 429 that names no time; together they outlast a window
Result = TypeVar("Result")


def response_of(error: BaseException | None) -> Any:
    """The HTTP response behind an error. The client wraps those of failed uploads and downloads in other errors."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    return response_of(error.__cause__) if response is None else response


def status_of(error: BaseException) -> int | None:
    return getattr(response_of(error), "status_code", None)


def is_unreachable(error: BaseException) -> bool:
    return isinstance(error, httpx.TransportError | ConnectionError | TimeoutError | errors.LocalEntryNotFoundError)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, errors.OfflineModeIsEnabled | HfquantError):
        return False
    if (status := status_of(error)) is not None:
        return status in (408, 429) or status >= 500
    # The client parses validate-yaml's answer before it reads the status, so a gateway's HTML page is a JSON error.
    if isinstance(error, JSONDecodeError):
        return True
    return is_unreachable(error) or (error.__cause__ is not None and is_unreachable(error.__cause__))


def asked_wait(error: BaseException) -> int | None:
    """The seconds that the Hub asked for, in `RateLimit` or in `Retry-After`."""
    headers = getattr(response_of(error), "headers", {})
    waits = []
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:  # every answer has the header, so with requests left it is not the cause
        waits.append(limit.reset_in_seconds + 1)  # the reset time is rounded
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        waits.append(int(after))
    elif date := parsedate_tz(after):
        waits.append(math.ceil(mktime_tz(date) - time.time()))
    return max(1, *waits) if waits else None


def retrying(action: Callable[[], Result], attempts: int = ATTEMPTS) -> Result:
    """Calls `action` up to `attempts` times. Waits for a rate limit are counted apart, in `RATE_LIMIT_WAITS`.

    huggingface_hub retries only its transfers of files. `model_info`, `whoami` and `create_repo` ask once, and the one
    hook under them, `set_client_factory`, would change the whole process.
    """
    rate_limit_waits, failure_waits = iter(RATE_LIMIT_WAITS), (2**power for power in range(attempts - 1))
    while True:
        try:
            return action()
        except Exception as error:
            status = status_of(error)
            if not is_transient(error) or not (wait := next(rate_limit_waits if status == 429 else failure_waits, 0)):
                raise
            wait = min(asked_wait(error) or wait, WINDOW + 1)
            cause = "The Hub's rate limit is reached" if status == 429 else "The Hub failed"
            log.warning("%s (%s). Trying again in %d s.", cause, status or type(error).__name__, wait)
            time.sleep(wait)


def one_line(message: object) -> str:
    """Returns a server's message as one printable line of at most 400 characters."""
    return " ".join(printable(str(message)).split())[:400]


def trusted_resource() -> str | None:
    """Returns the repo or user that trusted publishing is for. With one, huggingface_hub ignores stored tokens."""
    return os.environ.get("HF_OIDC_RESOURCE") or None


def publisher_failure(error: BaseException) -> InputError | None:
    """Returns a clear error if `error` came from fetching a trusted publisher's token, which any request may do."""
    if isinstance(error, errors.OIDCError):
        return InputError(f"Trusted publishing is not set up in this job. {one_line(error)}")
    response = response_of(error)
    if not trusted_resource() or response is None or is_transient(error):
        return None
    if response.url.path.endswith("/oauth/token"):
        if "invalid_request" in response.text:
            return InputError(
                f"The Hub cannot read the trusted publisher's request. HF_OIDC_RESOURCE is {trusted_resource()!r}: "
                "it must be the repo's id, as owner/name."
            )
        return InputError(
            f"The Hub refused this job as a trusted publisher of {trusted_resource()}. The repo must exist, and its "
            "settings must list a trusted publisher with exactly this job's repository, branch and workflow."
        )
    issuer = os.environ.get("ACTIONS_ID_TOKEN_REQUEST_URL", "").partition("?")[0]
    if issuer and str(response.url).startswith(issuer):
        return InputError(
            f"GitHub gave this job no id token for trusted publishing ({response.status_code}). "
            "Give the job `permissions: id-token: write`."
        )
    return None


def rate_limit_advice(error: BaseException) -> str:
    wait = asked_wait(error)
    return f"The Hub's rate limit (429) did not lift{f', and it asks for {wait} s more' if wait else ''}."


@contextmanager
def explained(repo: str, revision: str | None = None) -> Iterator[None]:
    """Turns a failure to read `repo` into an error that names the likely cause and the remedy."""
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if trusted_resource():
        log_in = "set HFQUANT_SOURCE_TOKEN, since a trusted publisher's token opens only its own repo"
    try:
        yield
    except HfquantError:
        raise
    except errors.HFValidationError:
        raise InputError(f"{repo} is neither a folder nor a Hub id such as owner/name.") from None
    except errors.GatedRepoError:
        raise InputError(f"{repo} is gated. Accept its terms on the Hub, then {log_in}.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{repo} has no revision {revision!r}. Name one of its branches, tags or commits.") from None
    except Exception as error:
        status = status_of(error)
        if refusal := publisher_failure(error):
            raise refusal from None
        if status == 403 and (reason := response_of(error).headers.get("X-Error-Message")):
            raise InputError(f"The token may not read {repo}. The Hub says: {one_line(reason)}") from None
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            at = f" at revision {revision!r}" if revision else ""
            raise InputError(
                f"{repo}{at} is no folder, and the Hub shows no such model. If it is private, {log_in}."
            ) from None
        if status == 429:
            raise HfquantError(
                f"Cannot read {repo}. {rate_limit_advice(error)} Without a token the limit is lower."
            ) from None
        if status:
            raise HfquantError(f"The Hub answered {status} for {repo}. Try again later.") from None
        if is_unreachable(error) or isinstance(error, JSONDecodeError):
            raise InputError(
                f"Cannot reach the Hub for {repo} ({error}). Check the network, or use a folder."
            ) from None
        raise
