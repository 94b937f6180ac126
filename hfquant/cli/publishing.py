"""The commands that push."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from hfquant.cli import github as actions
from hfquant.cli import options, terminal
from hfquant.cli.options import exit_code, working
from hfquant.errors import HfquantError, RequirementError, some
from hfquant.text import printable

if TYPE_CHECKING:
    from hfquant.fleet import Member
    from hfquant.hub.publish import Destination


def publish(destination: "Destination", folder: Path, json: bool) -> dict[str, Any]:
    with working():
        pushed = destination.publish(folder)
    if not json:
        where = pushed.pull_request or f"{destination.api.endpoint}/{pushed.repo}"
        terminal.say(f"{'Pushed to' if pushed.changed else 'Nothing changed at'} {where} (commit {pushed.commit[:8]})")
    return asdict(pushed)


def push(
    folder: Annotated[Path, Argument(metavar="DIR", help="A converted model's folder.")],
    repo: Annotated[str, Argument(help="owner/name")],
    private: options.Private = None,
    branch: options.Branch = None,
    tag: options.Tag = None,
    create_pr: options.CreatePr = False,
    force: options.Force = False,
    overwrite_repo: options.OverwriteRepo = False,
    json: options.Json = False,
) -> None:
    """Push a converted model to the Hub, as one commit."""
    with working():
        from hfquant.hub.publish import Destination

    result = publish(Destination(repo, private, branch, tag, create_pr, force, overwrite_repo), folder, json)
    if json:
        terminal.print_json(result)


def sync(
    file: Annotated[Path, Argument(help="A YAML list of sources, recipes and destinations.")],
    plan: Annotated[bool, Option("--plan", help="Only list what is stale. With --json, as an Actions matrix.")] = False,
    only: Annotated[str | None, Option(help="One destination, or one source.")] = None,
    no_push: Annotated[bool, Option("--no-push", help="Convert and gate what is stale, and push nothing.")] = False,
    json: options.Json = False,
    github: options.Github = False,
) -> None:
    """Convert and push the models of a fleet that are out of date."""
    with working():
        from hfquant.fleet import read_fleet

        results = [_sync_one(member, plan, not no_push, github) for member in read_fleet(file, only)]
    stale = [result for result in results if result["status"] == "stale"]
    keys = ("source", "recipe", "destination", "reason")
    matrix = {"include": [{key: result[key] for key in keys} for result in stale]}
    if json:
        terminal.print_json(matrix if plan else results)
    else:
        rows = [(result["destination"], result["status"], result["reason"] or "") for result in results]
        terminal.print_table(("Destination", "Status", "Reason"), rows)
    if github:
        alone = results[0] if len(results) == 1 else {}
        actions.set_outputs(matrix=matrix, stale=bool(stale), results=results)
        actions.set_outputs(repo=alone.get("repo"), commit=alone.get("commit"), figures=alone.get("figures", {}))
    if codes := [result["exit_code"] for result in results if "exit_code" in result]:
        raise Exit(min(codes))


def _sync_one(member: "Member", plan: bool, pushes: bool, github: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"source": member.entry.source, "recipe": member.recipe.name, "destination": member.repo}
    try:
        source = member.locate()
        if (reason := member.staleness(source)) is None or plan:
            return result | {"status": "stale" if reason else "current", "reason": reason}
        report, pushed = member.update(source, pushes)
        result |= {"figures": report.figures, **(asdict(pushed) if pushed else {})}
        if github:
            actions.summarize(report)
        if report.misses:
            raise RequirementError(f"The model misses {some(report.misses)}, so it was not pushed.")
        return result | {"status": "pushed" if pushed else "measured", "reason": reason}
    except Exception as error:  # one failure must not stop the others
        message = printable(error if isinstance(error, HfquantError) else repr(error))
        print(printable(f"Error: {member.repo}: {message}"), file=sys.stderr)
        if github:
            actions.summarize_failure(member.repo, message)
        return result | {"status": "failed", "reason": message, "exit_code": exit_code(error)}
