"""What a folder publishes in a repo: its own files, under a report and a card that also describe what stays there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hfquant.common.text_files import read_text
from hfquant.errors import HfquantError, InputError
from hfquant.hub.licences import cards_of, licence_files, require_licence
from hfquant.hub.model_files import locate
from hfquant.hub.upload import Upload, folder_uploads
from hfquant.report.card import CARD_FILE, HERE, for_repo, render
from hfquant.report.card_edits import card_metadata, merge_card
from hfquant.report.conversions import with_earlier_files, without_deleted_misses, write_summary
from hfquant.report.inherit import MAX_CARD_BYTES, licence_in, source_metadata
from hfquant.report.inspection import describe_folder, verify_files
from hfquant.report.results import Report, Variant


@dataclass
class Publication:
    """A verified folder on its way to the Hub. The folder is never changed: what is revised goes to `scratch`."""

    folder: Path
    scratch: Path
    saved: Report  # as the folder has it
    report: Report  # as the repo will have it
    uploads: dict[str, Upload] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path, scratch: Path) -> "Publication":
        """Reads the folder's report and lists its files. Raises if a file is missing or damaged."""
        saved = describe_folder(folder)
        report = without_deleted_misses(saved, folder)
        verify_files(report, folder)
        publication = cls(folder, scratch, saved, saved, folder_uploads(folder, report))
        if report is not saved:
            publication._revise(report)
        return publication

    def keep(self, earlier: Report, variants: list[Variant]) -> None:
        """Lists these GGUF files of the repo beside the folder's."""
        if variants:
            self._revise(with_earlier_files(self.report, earlier, variants))

    def _revise(self, report: Report) -> None:
        self.report = report
        self.uploads |= {name: Upload(self.scratch / name) for name in write_summary(report, self.scratch)}

    def card(self, repo: str, edited: Sequence[str] = ()) -> str:
        """The card, with what a person added to the folder's. `edited` files changed after the model was measured."""
        report = self.report
        if edited and report.is_measured:
            caveat = f"The figures were measured without the edits that were made by hand to {', '.join(edited)}."
            report = report.model_copy(update={"caveats": [*report.caveats, caveat]})
        if not (self.folder / CARD_FILE).exists():
            return for_repo(render(report), repo)
        card = read_text(self.folder / CARD_FILE, MAX_CARD_BYTES)
        if report is not self.saved:
            card = merge_card(card, render(report))
        return for_repo(card, repo)

    def require_licence(self, ask_source: bool) -> None:
        """Raises unless the card has the source's licence.

        A model that was saved from Python, or converted from a cached copy, may never have seen its source's card. So
        with `ask_source`, a report that has no licence takes that of its source on the Hub, with the licence files.
        """
        remedy = f"Put it in the metadata of {self.folder / CARD_FILE}, then push again."
        report, source = self.report, self.report.source
        if ask_source and source.id and not licence_in(report.metadata):
            try:
                files = locate(source.id, source.commit)
                report.metadata |= licence_in(source_metadata(*cards_of(files)))
                self.uploads = {name: Upload(files.fetch([name])[0]) for name in licence_files(files)} | self.uploads
            except HfquantError as error:
                if not card_metadata(self.card(HERE)).get("license"):
                    raise InputError(
                        f"The card has no licence, and the source's is unknown. {error} {remedy}"
                    ) from None
        require_licence(card_metadata(self.card(HERE)), report.metadata, remedy)
