"""What templates mean for one deployment: its start-up time, and how long its templates stay."""

from collections.abc import Iterable

from miniserve.controller import templates
from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import DeploymentRecord
from miniserve.policy import warm
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import KeepTemplate, StartReport, TemplateInfo


class Warmth:
    """Follows the starts of a deployment's replicas."""

    def __init__(
        self, cluster: Cluster, record: DeploymentRecord, record_event: RecordEvent
    ) -> None:
        self._cluster = cluster
        self._record = record
        self._record_event = record_event

    def on_started(self, elapsed_s: float, report: StartReport | None) -> None:
        """`elapsed_s` includes any wait for a template. An earlier release sends no report."""
        record = self._record
        previous = record.last_start
        record.last_start = report
        if report is None or report.template == "off":
            record.startup_s = _average(record.startup_s, elapsed_s)
            record.warm_startup_s = None
        else:
            if previous is None or previous.template != report.template:
                record.warm_startup_s = None
            record.startup_s = _average(record.startup_s, report.own_s + report.saved_s)
            record.warm_startup_s = _average(record.warm_startup_s, report.own_s)
        is_new_reason = (
            report and report.reason and (not previous or previous.reason != report.reason)
        )
        if is_new_reason and record.spec.config.warm_start == "model":
            self._record_event("deploy", self.note)

    @property
    def startup_s(self) -> float | None:
        """How long the next replica will take to start."""
        record = self._record
        usable = [
            template
            for node, template in templates.templates_of(
                self._cluster.nodes.values(), record.app, record.spec
            )
            if node.is_open
        ]
        if not usable:
            return record.startup_s
        best = max(usable, key=lambda template: template.saved_s)
        is_as_before = record.last_start is not None and record.last_start.template == best.kind
        warm_s = record.warm_startup_s if is_as_before else None
        return warm.startup_now(record.startup_s, warm_s, best.saved_s)

    @property
    def note(self) -> str:
        """Why the last start was slower than it could have been. Empty if it was not."""
        start = self._record.last_start
        mode = self._record.spec.config.warm_start
        if start is None or mode == "off":
            return ""
        sentences = []
        if start.reason and mode == "model" and start.template != "model":
            sentences.append(f"Each replica runs the constructor itself, as {start.reason}.")
        elif start.reason:
            sentences.append(f"Each replica imports some libraries itself, as {start.reason}.")
        if mode == "libraries" and warm.would_model_help(start.constructor_s, start.own_s):
            sentences.append(
                f"The constructor takes {start.constructor_s:.1f} s of a start of "
                f'{start.own_s:.1f} s. With warm_start="model" it would run only once.'
            )
        return " ".join(sentences)


def _average(earlier: float | None, latest: float) -> float:
    return latest if earlier is None else (earlier + latest) / 2


def keep_command(
    template: TemplateInfo, specs: Iterable[DeploymentSpec] | None
) -> KeepTemplate | None:
    """What to tell the template's worker, or None if it knows.

    `specs` are those that the application runs or may return to, or None if it does not exist.
    """
    if specs is None and template.keep_s is None:
        return None  # Its first deploy may still be on its way.
    keep_times = [
        spec.config.keep_warm_s
        for spec in specs or ()
        if spec.config.warm_start != "off" and template.version in ("", spec.version)
    ]
    if not keep_times:
        return KeepTemplate(template_id=template.id, keep_s=0, is_wanted=False)
    if max(keep_times) == template.keep_s:
        return None
    return KeepTemplate(template_id=template.id, keep_s=max(keep_times))
