"""`hfquant sync`: keeps the quantized repos of many models current."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from huggingface_hub import constants

from hfquant.common.text import printable
from hfquant.errors import HfquantError, InputError
from hfquant.hub.model_files import ModelFiles
from hfquant.hub.public_cache import cached_repos, trim
from hfquant.hub.publish import Destination, Pushed
from hfquant.pipeline.convert import Conversion
from hfquant.pipeline.fleet import Member
from hfquant.pipeline.input_digests import InputDigests
from hfquant.pipeline.staleness import staleness
from hfquant.report.results import Report
from hfquant.report.succession import SYNCED_TO


@dataclass
class Outcome:
    """What `sync` did with one member."""

    member: Member
    status: Literal["current", "stale", "measured", "pushed", "failed"] = "current"
    reason: str | None = None  # why it is stale, or why it failed
    report: Report | None = None
    pushed: Pushed | None = None
    error: Exception | None = None
    kept: Path | None = None  # the finished folder, if it missed a requirement or its push failed


@dataclass(frozen=True)
class Sync:
    """One run over a fleet."""

    plan_only: bool = False
    push: bool = True
    force: bool = False  # treat every member as stale
    overwrite_repo: bool = False  # also replace what sync did not make
    digests: InputDigests = field(default_factory=InputDigests)

    def run_all(self, members: list[Member], saves_disk: bool = False) -> Iterator[Outcome]:
        """With `saves_disk`, large downloads that this run made are deleted once no later member names them."""
        cache = Path(constants.HF_HUB_CACHE)
        earlier = cached_repos(cache) if saves_disk else set()
        for number, member in enumerate(members, 1):
            yield (outcome := self.run(member))
            if saves_disk and outcome.reason and not self.plan_only and cache.is_dir():
                trim(cache, earlier | {later.entry.source for later in members[number:]})

    def run(self, member: Member) -> Outcome:
        """Converts and pushes a member that is stale. An error goes in the outcome, so the other members go on."""
        outcome = Outcome(member)
        try:
            files = member.conversion.locate(member.entry.source, member.entry.revision)
            inputs, destination = self.digests.of(member.conversion, files), member.destination()
            reason = staleness(destination, files.provenance, member.recipe, inputs)
            outcome.reason = reason or ("it was forced" if self.force else None)
            outcome.status = "stale" if outcome.reason else "current"
            if outcome.reason and not self.plan_only:
                conversion = self.digests.with_downloads(member.conversion)
                self._update(replace(conversion, inputs=inputs | {SYNCED_TO: destination.repo}), files, outcome)
        except Exception as error:
            outcome.status, outcome.error = "failed", error
            outcome.reason = printable(error if isinstance(error, HfquantError) else repr(error))
            if outcome.kept and str(outcome.kept) not in outcome.reason:
                outcome.reason += f" The model is kept in {outcome.kept}. Give `hfquant push` the same options."
        return outcome

    def _update(self, conversion: Conversion, files: ModelFiles, outcome: Outcome) -> None:
        destination = replace(outcome.member.destination(), overwrite_repo=self.overwrite_repo) if self.push else None
        if destination:
            _refuse_to_open(destination)
        scratch = Path(tempfile.mkdtemp(prefix="hfquant-"))
        try:
            converted = conversion.run(files, scratch / "model", destination)
            if converted is None:
                return
            outcome.report = converted.report
            try:
                outcome.pushed = converted.gate_and_push()
            except Exception:
                outcome.kept = converted.folder
                raise
            outcome.status = "pushed" if outcome.pushed else "measured"
        finally:
            if not outcome.kept:
                shutil.rmtree(scratch, ignore_errors=True)


def _refuse_to_open(destination: Destination) -> None:
    """Raises if a private repo is meant to be public. A push leaves it private, so it would be stale for ever."""
    if destination.private is False and destination.is_private():
        raise InputError(
            f"{destination.repo} is private, and hfquant does not change that. "
            "Make it public on the Hub, or leave out `private: false` and --public."
        )
