"""Asks the Hub whether it will accept a card's metadata."""

from huggingface_hub import HfApi
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from hfquant.errors import InputError
from hfquant.hub.network import one_line

TIMEOUT = 60  # seconds


def validate_card(api: HfApi, card: str, remedy: str) -> None:
    """Raises InputError, ending in `remedy`, if the Hub refuses the card's metadata.

    huggingface_hub's own checks either send no token, or lose the status and headers of an answer that is not JSON.
    """
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": card, "repoType": "model"},
        headers=build_hf_headers(token=api.token),
        timeout=TIMEOUT,
    )
    if response.status_code != 400:
        hf_raise_for_status(response)
        return
    try:
        findings = [str(finding["message"]) for finding in response.json()["errors"]]
    except (ValueError, KeyError, TypeError):
        findings = [response.text]
    reasons = "; ".join(one_line(finding).rstrip(".") for finding in findings[:3])
    raise InputError(f"The Hub refuses the card's metadata, so nothing was pushed: {reasons}. {remedy}")
