"""`hfquant sync`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from hfquant.cli import github as actions
from hfquant.cli import options, terminal
from hfquant.cli.options import exit_code, reserving_stdout
from hfquant.common.progress import log
from hfquant.common.text import printable

if TYPE_CHECKING:
    from hfquant.pipeline.sync import Outcome


def sync(
    file: Annotated[Path, Argument(help="A YAML list of sources, recipes and destinations.")],
    plan: Annotated[bool, Option("--plan", help="Only list what is stale. With --json, as an Actions matrix.")] = False,
    only: Annotated[str | None, Option(help="One destination, or one source.")] = None,
    no_push: Annotated[bool, Option("--no-push", help="Convert and gate what is stale, and push nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Convert what is current too. Requirements still apply.")] = False,
    require: options.Require = None,
    max_size: Annotated[str | None, Option(help="For each model's weight files, such as 90MB.")] = None,
    install_line: Annotated[str | None, Option(help="How the cards say to install hfquant.")] = None,
    private: options.Private = None,
    branch: options.Branch = None,
    create_pr: options.CreatePr = False,
    overwrite_repo: options.OverwriteRepo = False,
    json: options.Json = False,
    github: options.Github = False,
) -> None:
    """Convert and push the models of a fleet that are out of date."""
    with reserving_stdout():
        from hfquant.pipeline.fleet import Overrides, read_fleet
        from hfquant.pipeline.sync import Sync

        members = read_fleet(file, only, Overrides(require or (), max_size, install_line, private, branch, create_pr))
        job = Sync(plan_only=plan, push=not no_push, force=force, overwrite_repo=overwrite_repo)
        results = [_reported(outcome, github) for outcome in job.run_all(members, saves_disk=github)]
    stale = [result for result in results if result["status"] == "stale"]
    keys = ("source", "recipe", "destination", "reason")
    matrix = {"include": [{key: result[key] for key in keys} for result in stale]}
    if json:
        terminal.print_json(matrix if plan else results)
    else:
        rows = [(result["destination"], result["status"], result["reason"] or "") for result in results]
        terminal.print_table(("Destination", "Status", "Reason"), rows)
    if github:
        _set_outputs(results, matrix["include"])
    if codes := [result["exit_code"] for result in results if "exit_code" in result]:
        raise Exit(min(codes))


def _set_outputs(results: list[dict[str, Any]], jobs: list[dict[str, Any]]) -> None:
    if len(jobs) > actions.MAX_MATRIX_JOBS:
        log.warning("A matrix takes %d of the %d stale models. The rest wait.", actions.MAX_MATRIX_JOBS, len(jobs))
    actions.set_outputs(matrix={"include": jobs[: actions.MAX_MATRIX_JOBS]}, stale=bool(jobs), results=results)
    alone = results[0] if len(results) == 1 else {}
    actions.set_outputs(repo=alone.get("repo"), commit=alone.get("commit"), figures=alone.get("figures", {}))
    actions.set_outputs(folder=alone.get("folder"))


def _reported(outcome: "Outcome", github: bool) -> dict[str, Any]:
    """Reports one member as soon as it is done, and returns its part of the JSON."""
    member = outcome.member
    result: dict[str, Any] = {"source": member.entry.source, "recipe": member.recipe.name, "destination": member.repo}
    if outcome.report:
        result |= {"figures": outcome.report.figures, **(asdict(outcome.pushed) if outcome.pushed else {})}
        if github:
            actions.summarize(outcome.report)
    result |= {"status": outcome.status, "reason": outcome.reason}
    if outcome.kept:
        result["folder"] = str(outcome.kept)
    if outcome.error:
        print(printable(f"Error: {member.repo}: {outcome.reason}"), file=sys.stderr)
        if github:
            actions.summarize_failure(member.repo, outcome.reason)
        result["exit_code"] = exit_code(outcome.error)
    return result
