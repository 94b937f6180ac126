"""Lands a set of changes as exactly one commit or pull request, however many attempts that takes."""

from dataclasses import dataclass
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, Discussion, HfApi

from hfquant.errors import HfquantError, InputError, some
from hfquant.hub.card_rules import validate_card
from hfquant.hub.changes import Changes
from hfquant.hub.network import retrying
from hfquant.hub.remote import Remote, repo_info


@dataclass(frozen=True)
class Pushed:
    """The outcome of a push. `changed` is False if the repo already held the same files."""

    repo: str
    commit: str
    changed: bool
    pull_request: str | None = None


def open_pull_requests(api: HfApi, repo: str) -> list[Discussion]:
    return retrying(
        lambda: list(api.get_repo_discussions(repo, discussion_type="pull_request", discussion_status="open"))
    )


def moved(repo: str) -> HfquantError:
    return HfquantError(f"{repo} changed meanwhile, so nothing was pushed. Look at the change, then push again.")


@dataclass
class Commit:
    api: HfApi
    repo: str
    branch: str | None
    parent: str  # the commit that the changes were planned against
    changes: Changes
    message: str
    create_pr: bool
    was_sent: bool = False

    def land(self, tag: str | None) -> Pushed:
        if tag and (tagged := self._at(tag)).info and not self.changes.are_in(tagged):
            raise InputError(f"{self.repo} already has a tag or branch {tag!r}, of other files. Choose a new one.")
        if (branch := self.branch) and self._at(branch).info is None:
            retrying(lambda: self.api.create_branch(self.repo, branch=branch, revision=self.parent, exist_ok=True))
        pushed = retrying(self._attempt)
        if tag:
            retrying(lambda: self.api.create_tag(self.repo, tag=tag, revision=pushed.commit, exist_ok=True))
        return pushed

    def _at(self, revision: str | None) -> Remote:
        return Remote(self.api, self.repo, repo_info(self.api, self.repo, revision))

    def _attempt(self) -> Pushed:
        """Commits the changes unless the repo already has them, as it may after an attempt that timed out."""
        now = self._at(self.branch)
        if now.info and self.changes.are_in(now):
            return Pushed(self.repo, str(now.info.sha), self.was_sent)
        if self.create_pr and (proposed := self._already_proposed()):
            return proposed
        if now.info is None or now.info.sha != self.parent:
            raise moved(self.repo)
        if self.was_sent:  # if create_commit's own validation failed, only this shows its status and its wait
            validate_card(self.api, self.changes.card, "Correct README.md.")
        additions = [CommitOperationAdd(name, upload.content) for name, upload in self.changes.uploads.items()]
        if ".gitignore" in now.files:
            self._refuse_ignored(additions)
        deletions: list[Any] = [CommitOperationDelete(name, is_folder=False) for name in self.changes.deletions]
        self.was_sent = True
        done = self.api.create_commit(
            self.repo,
            [*additions, *deletions],
            commit_message=self.message,
            revision=self.branch,
            create_pr=self.create_pr,
            parent_commit=self.parent,
        )
        return Pushed(self.repo, done.oid, True, done.pr_url)

    def _already_proposed(self) -> Pushed | None:
        for request in open_pull_requests(self.api, self.repo):
            if request.title == self.message:
                proposal = self._at(request.git_reference)
                if proposal.info and self.changes.are_in(proposal):
                    return Pushed(self.repo, str(proposal.info.sha), self.was_sent, request.url)
        return None

    def _refuse_ignored(self, additions: list[CommitOperationAdd]) -> None:
        """Raises if the repo's .gitignore excludes a file to add, which huggingface_hub would silently leave out."""
        self.api.preupload_lfs_files(
            self.repo, additions, revision=self.branch, create_pr=self.create_pr, free_memory=False
        )
        if ignored := [added.path_in_repo for added in additions if getattr(added, "_should_ignore", False)]:
            raise InputError(
                f"The .gitignore in {self.repo} excludes {some(ignored)}, so nothing was pushed. Change it on the Hub."
            )
