"""Pushes a folder to the Hub as one commit, or not at all."""

import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, ModelInfo, errors
from huggingface_hub.utils import validate_repo_id

from hfquant.checkpoint.manifest import Provenance
from hfquant.common.progress import log
from hfquant.errors import HfquantError, InputError, RequirementError, some
from hfquant.hub import access, network
from hfquant.hub.card_rules import validate_card
from hfquant.hub.changes import check_edits, check_names, lost_weights, own_weights, plan_changes
from hfquant.hub.commit import Commit, Pushed, moved, open_pull_requests
from hfquant.hub.earlier import require_replaceable, staying
from hfquant.hub.licences import require_licence
from hfquant.hub.network import retrying
from hfquant.hub.publication import Publication
from hfquant.hub.remote import Remote, repo_info
from hfquant.report.card import CARD_FILE
from hfquant.report.results import Report
from hfquant.report.succession import SYNCED_TO

__all__ = ["Destination", "Pushed"]

REF_NAME = re.compile(r"(?!.*(\.\.|//|/\.|\.lock(/|$)|[./]$))\w[\w./+-]*")


@dataclass
class Destination:
    """A Hub repo to push to. `check` records the commit that it is at, and `publish` fails if it has moved since."""

    repo: str
    private: bool | None = None  # None keeps the repo's visibility; a new one is private if the source is restricted
    branch: str | None = None
    tag: str | None = None
    create_pr: bool = False
    force: bool = False  # push even if a requirement is missed
    overwrite_repo: bool = False  # push even to the source's repo, or over other weights or a person's files
    only_measured: bool = False

    api: HfApi = field(default_factory=HfApi, repr=False)
    head: Any = field(default=None, repr=False)  # the branch's ModelInfo, or main's if it is new; None: no repo
    checked: bool = False

    def check(self, provenance: Provenance) -> "Destination":
        """Raises, before a conversion, the errors of access, privacy and edits that its push would meet."""
        with self._explained():
            self._check_repo(provenance)
            check_edits(self._remote(), provenance, self.overwrite_repo)
        self.checked = True
        return self

    def check_weights(self, planned: Report) -> None:
        """Raises, after `check` and before a conversion, if its push would remove weights that it may not."""
        if self.overwrite_repo:
            return
        with self._explained():
            remote = self._remote()
            self._require_replaceable(remote, own_weights(remote), planned)
            check_names(remote, planned)

    def check_metadata(self, inherited: Mapping[str, Any]) -> None:
        """Raises, before a conversion, if the source's licence is unreadable or the Hub would refuse its metadata."""
        card = f"---\n{yaml.safe_dump(dict(inherited))}---\n"
        remedy = "It comes from the source's card. Convert without pushing, correct README.md, then push."
        require_licence(inherited, inherited, "Correct that line, or convert without pushing and add it to the card.")
        with self._explained():
            retrying(lambda: validate_card(self.api, card, remedy))

    def publish(self, folder: Path) -> Pushed:
        """Verifies the folder, enforces its requirements, and pushes it as one commit or pull request."""
        with tempfile.TemporaryDirectory() as scratch:
            publication = Publication.of(folder, Path(scratch))
            self._enforce_requirements(publication.report)
            publication.require_licence(ask_source=not self.checked)
            return self._publish(publication)

    def _publish(self, publication: Publication) -> Pushed:
        folder, report = publication.folder, publication.report
        if not self.checked:
            with self._explained():
                self._check_repo(report.source)
            self.checked = True
        source = f"{report.source.id}@{str(report.source.commit)[:8]}" if report.source.id else "a local model"
        message = f"Quantize {source} with hfquant ({report.recipe.get('name', 'custom')})"
        log.info("Pushing to %s", self.repo)
        with self._explained(f"The folder is kept: run `{self._push_command(folder)}` to try again."):
            remote = self._remote()
            if earlier := remote.earlier:
                publication.keep(earlier, staying(remote, earlier, report, self._syncs(report)))
            changes = plan_changes(remote, publication, self.overwrite_repo)
            if not self.overwrite_repo:
                self._require_replaceable(remote, lost_weights(remote, changes, report), report)
            remedy = f"Correct {folder / CARD_FILE}, then run `{self._push_command(folder)}`."
            retrying(lambda: validate_card(self.api, changes.card, remedy))
            if self.head is None:
                self._create()
            commit = Commit(self.api, self.repo, self.branch, self.head.sha, changes, message, self.create_pr)
            return commit.land(self.tag)

    def _syncs(self, report: Report) -> bool:
        """Whether `sync` made this result for this repo. That still holds if its push failed, and a person retries."""
        return all(part.inputs.get(SYNCED_TO, "").casefold() == self.repo.casefold() for part in report.parts)

    def _require_replaceable(self, remote: Remote, weights: list[str], report: Report) -> None:
        forks = bool(weights and self.branch) and not self.create_pr and self._info(self.branch) is None
        require_replaceable(remote, weights, report, self._syncs(report), forks)

    def is_private(self) -> bool | None:
        """The repo's visibility on the Hub now, or None if it does not exist."""
        with self._reading():
            info = self._info(None)
        return None if info is None else bool(info.private)

    def states(self) -> list[ModelInfo]:
        """The repo's info at the branch, if it exists, and with `create_pr` also at each open pull request."""
        with self._reading():
            head = self._info(self.branch)
            waiting = open_pull_requests(self.api, self.repo) if head and self.create_pr else []
            return list(filter(None, [head, *(self._info(request.git_reference) for request in waiting)]))

    def remote_json(self, name: str, state: ModelInfo | None = None) -> dict[str, Any]:
        with network.explained(self.repo):
            return Remote(self.api, self.repo, state or self.head).json(name)

    def _info(self, revision: str | None) -> ModelInfo | None:
        return repo_info(self.api, self.repo, revision)

    def _remote(self) -> Remote:
        return Remote(self.api, self.repo, self.head)

    def _check_names(self) -> None:
        try:
            validate_repo_id(self.repo)
        except errors.HFValidationError:
            raise InputError(f"{self.repo!r} is not a repo id. Write it as owner/name.") from None
        if not self.repo.isascii():
            raise InputError(f"{self.repo!r} is not a repo id. The Hub allows ASCII letters, digits, -, _ and dots.")
        if wrong := [name for name in (self.branch, self.tag) if name is not None and not REF_NAME.fullmatch(name)]:
            raise InputError(f"{wrong[0]!r} is not a name that a branch or a tag can have.")
        if self.tag and self.create_pr:
            raise InputError("A pull request cannot be tagged. Tag it once it is merged.")

    def _check_repo(self, source: Provenance) -> None:
        self._check_names()
        self.repo = access.full_name(self.api, self.repo)
        access.check_publisher_covers(self.repo)
        self.head = self._info(self.branch) or (self._info(None) if self.branch else None)
        names = {self.repo.casefold(), str(getattr(self.head, "id", "")).casefold()}  # a renamed repo redirects
        if str(source.id).casefold() in names and not self.overwrite_repo:
            raise InputError(f"{self.repo} is the source itself. Push to another repo, or pass --overwrite-repo.")
        is_restricted = source.private or source.gated
        if self.head is None:
            access.check_can_create(self.api, self.repo)
            self.private = is_restricted if self.private is None else self.private
            return
        needs_branch = self.branch is not None and self.create_pr and self._info(self.branch) is None
        access.check_can_write(self.api, self.repo, self.create_pr and not needs_branch)
        if not self.head.private and self.private:
            raise InputError(f"{self.repo} is public, and --private does not change that. Make it private on the Hub.")
        if is_restricted and self.private is None and not (self.head.private or self.head.gated):
            raise InputError(
                f"The source is private or gated, and {self.repo} is public. Pass --public to push anyway."
            )
        remote = self._remote()
        if remote.content_names and not (self.overwrite_repo or remote.is_ours):
            raise InputError(
                f"{self.repo} holds {some(sorted(remote.content_names))}, which hfquant did not make. "
                "Push to another repo, or pass --overwrite-repo."
            )

    def _enforce_requirements(self, report: Report) -> None:
        if report.misses and not self.force:
            failing = [variant.file for variant in report.variants if report.of(variant).misses]
            rest = f" To push the other files, delete {some(failing)}." if report.variants[len(failing) :] else ""
            raise RequirementError(
                f"The model misses {some(report.misses)}, so it was not pushed. --force pushes it anyway.{rest}"
            )
        if self.only_measured and not report.is_measured:
            raise RequirementError(
                "The model's fidelity was not measured, so it was not pushed. Give it evaluation data."
            )
        if not (report.install or report.exported):
            log.warning(
                "The card has no install line, so a reader will not know where to get hfquant. "
                "Convert with --install-line, or set HFQUANT_INSTALL."
            )

    def _create(self) -> None:
        retrying(lambda: self.api.create_repo(self.repo, private=self.private, exist_ok=True))
        self.head = self._info(None)
        if self.head is None:
            raise InputError(f"{self.repo} exists, but the token has no access to it. Grant that, or use another.")
        if self._remote().content_names or (self.private and not self.head.private):
            raise moved(self.repo)

    def _push_command(self, folder: Path) -> str:
        """Returns the command that retries this push. Without its options, it would go to main, perhaps in public."""
        words = ["hfquant", "push", str(folder), self.repo]
        words += ["--branch", self.branch] if self.branch else []
        words += ["--tag", self.tag] if self.tag else []
        flags = {
            "--private": self.private,
            "--public": self.private is False,
            "--create-pr": self.create_pr,
            "--force": self.force,
            "--overwrite-repo": self.overwrite_repo,
        }
        return shlex.join([*words, *(flag for flag, is_set in flags.items() if is_set)])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._explained():
            self._check_names()
            self.repo = access.full_name(self.api, self.repo)
        with network.explained(self.repo):
            yield

    @contextmanager
    def _explained(self, outcome: str = "Nothing was pushed.") -> Iterator[None]:
        try:
            yield
        except HfquantError:
            raise
        except Exception as error:
            raise (network.publisher_failure(error) or self._explain(error, outcome)) from None

    def _explain(self, error: Exception, outcome: str) -> HfquantError:
        status = network.status_of(error)
        if status in (409, 412):
            return moved(self.repo)
        if status == 429:
            return HfquantError(f"The push to {self.repo} failed. {network.rate_limit_advice(error)} {outcome}")
        if status == 403 and (reason := network.response_of(error).headers.get("X-Error-Message")):
            return InputError(f"The Hub denies access to {self.repo}: {network.one_line(reason)} {outcome}")
        if status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError):
            return InputError(
                f"No write access to {self.repo}. Log in with `hf auth login`, or set HF_TOKEN to a write token."
            )
        if not self.checked and status is None and network.is_unreachable(error):
            return InputError(f"Cannot reach the Hub for {self.repo} ({error}). Check the network.")
        return HfquantError(f"The push to {self.repo} failed: {network.one_line(error)} {outcome}")
